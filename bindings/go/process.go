package cloche

import (
	"context"
	"errors"
	"io"
	"runtime"
)

// Process is a command that [Sandbox.Spawn] started. Close it when you are done with it. One that you forget runs
// on while its sandbox does, with its input closed and its output discarded.
type Process struct {
	ctx     context.Context
	sandbox *Sandbox
	target  string
	op      *operation
	outputs *outputs
}

// Spawn starts a command, whose output is then read as it comes. As with [os/exec.CommandContext], the context
// covers the command's whole life: its end kills the command, and fails reads and writes.
func (s *Sandbox) Spawn(ctx context.Context, command ...string) (*Process, error) {
	return s.SpawnWith(ctx, command, SpawnOptions{})
}

// SpawnWith is [Sandbox.Spawn] with options.
func (s *Sandbox) SpawnWith(ctx context.Context, command []string, options SpawnOptions) (*Process, error) {
	return s.follow(ctx, invocation{"sandbox.spawn", arguments{"command": command}, options}, options.Background != "")
}

// Attach joins a background process of a detached sandbox. Its recent output comes first. Closing it, or the end
// of the context, only leaves it.
func (s *Sandbox) Attach(ctx context.Context, name string) (*Process, error) {
	return s.follow(ctx, invocation{"sandbox.attach", arguments{"name": name}, nil}, true)
}

func (s *Sandbox) follow(ctx context.Context, r invocation, isBackground bool) (*Process, error) {
	var ready struct {
		Target string `json:"target"`
	}
	op, err := begin(ctx, s.target, r, nil, &ready)
	if err != nil {
		return nil, err
	}
	op.endWith(ctx)
	process := &Process{ctx, s, ready.Target, op, &outputs{op: op}}
	runtime.SetFinalizer(process, func(p *Process) {
		if isBackground {
			p.op.end(errClosed)
		} else {
			go abandon(p.op)
		}
	})
	return process, nil
}

// Stdin is the command's input, if it has StdinPiped or a Terminal. A write waits until the command has room, and
// fails with [io.ErrClosedPipe] if nothing reads it.
func (p *Process) Stdin() io.WriteCloser { return processInput{p} }

// Stdout is the command's output. As with pipes, read Stderr at the same time if the command may write much
// there: once 1 MiB of one is unread, the other waits. [Process.Stream] reads both.
func (p *Process) Stdout() io.Reader { return processOutput{p, stdout} }

// Stderr is like [Process.Stdout].
func (p *Process) Stderr() io.Reader { return processOutput{p, stderr} }

// Stream copies the command's output to the writers as it comes, and waits for its end. A nil writer discards.
// Cancelling this call, or a writer's error, leaves the command running.
func (p *Process) Stream(ctx context.Context, stdout, stderr io.Writer) (ExitStatus, error) {
	if err := p.outputs.copy(ctx, [2]io.Writer{stdout, stderr}); err != nil {
		return ExitStatus{}, err
	}
	return p.Wait(ctx)
}

// Close kills the command, if it still runs, with all that it started, and drops its unread output.
func (p *Process) Close() error {
	if p != nil {
		runtime.SetFinalizer(p, nil)
		p.op.end(errClosed)
	}
	return nil
}

func onProcess[Result any](ctx context.Context, p *Process, r invocation, onProgress func(Progress)) (Result, error) {
	defer runtime.KeepAlive(p)
	result, err := call[Result](ctx, p.target, r, onProgress)
	if errors.Is(err, ErrClosed) && p.ctx.Err() != nil {
		return result, cancelled(p.ctx)
	}
	if output, ok := any(&result).(*Output); ok && err == nil {
		p.outputs.prependTo(output)
	}
	return result, err
}

// abandon lets a command finish: a server must not die whenever the garbage collector happens to run.
func abandon(op *operation) {
	op.closeInput()
	(&outputs{op: op}).copy(context.Background(), [2]io.Writer{})
	op.end(errClosed)
}

type processInput struct{ process *Process }

func (i processInput) Write(bytes []byte) (int, error) {
	defer runtime.KeepAlive(i.process)
	written, err := i.process.op.write(i.process.ctx, bytes)
	if err == io.ErrClosedPipe {
		hint := "spawn it with `StdinPiped`, and write before it ends"
		err = &Error{Code: ErrClosed, Message: "nothing reads the command's input", Hint: hint, cause: err}
	}
	return written, err
}

func (i processInput) Close() error {
	i.process.op.closeInput()
	return nil
}

type processOutput struct {
	process *Process
	channel int
}

func (o processOutput) Read(into []byte) (int, error) {
	defer runtime.KeepAlive(o.process)
	return o.process.outputs.read(o.process.ctx, o.channel, into)
}

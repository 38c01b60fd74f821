package cloche

import (
	"context"
	"runtime"
)

// Sandbox is a running guest. It ends when you close it or your program ends. If you forget it, and all that
// works on it, the garbage collector ends it and discards its changes.
type Sandbox struct {
	owner  *operation
	target string
	info   SandboxInfo
}

// Create checks the options, boots the guest, and returns once it can run commands. The context covers only this
// call.
func Create(ctx context.Context, options Options) (*Sandbox, error) {
	return open(ctx, "", invocation{"create", nil, options}, options.OnProgress)
}

// Connect connects to a detached sandbox that is running. Closing it then only disconnects.
func Connect(ctx context.Context, name string) (*Sandbox, error) {
	return open(ctx, "", invocation{"connect", arguments{"name": name}, nil}, nil)
}

func open(ctx context.Context, target string, r invocation, onProgress func(Progress)) (*Sandbox, error) {
	var created struct {
		Target string      `json:"target"`
		Info   SandboxInfo `json:"info"`
	}
	owner, err := begin(ctx, target, r, onProgress, &created)
	if err != nil {
		return nil, err
	}
	sandbox := &Sandbox{owner, created.Target, created.Info}
	// Close leaves this in place, as the changes and the denials are still asked for afterwards.
	runtime.SetFinalizer(sandbox, func(s *Sandbox) { s.owner.end(errClosed) })
	return sandbox, nil
}

// Info says what runs the sandbox.
func (s *Sandbox) Info() SandboxInfo { return s.info }

// Files gives the guest's files.
func (s *Sandbox) Files() Files { return Files{s} }

// OnApproval answers each request that waits with what decide gives, each in a goroutine of its own. It returns
// nil once the sandbox is closed, so start it with `go`.
func (s *Sandbox) OnApproval(ctx context.Context, decide func(Approval) Reply) error {
	for {
		approval, err := s.NextApproval(ctx)
		if approval == nil {
			return err
		}
		go func() {
			// It fails if the request no longer waits, or if that is no reply.
			if _, err := s.Answer(ctx, approval.ID, decide(*approval)); err != nil {
				_, _ = s.Answer(ctx, approval.ID, ReplyDeny)
			}
		}()
	}
}

// Close is [Sandbox.CloseContext], waiting as long as it takes. It does nothing to a nil sandbox.
func (s *Sandbox) Close() error {
	if s == nil {
		return nil
	}
	return s.CloseContext(context.Background())
}

func onSandbox[Result any](ctx context.Context, s *Sandbox, r invocation, onProgress func(Progress)) (Result, error) {
	defer runtime.KeepAlive(s)
	return call[Result](ctx, s.target, r, onProgress)
}

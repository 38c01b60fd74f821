package cloche

import (
	"context"
	"io"
	"runtime"
)

// Decisions is a stream of the gateway's decisions.
type Decisions struct {
	sandbox *Sandbox
	op      *operation
}

// Decisions gives each line of the decision log from now on. The context covers only this call.
func (s *Sandbox) Decisions(ctx context.Context) (*Decisions, error) {
	op, err := begin(ctx, s.target, invocation{name: "sandbox.decisions"}, nil, &struct{}{})
	if err != nil {
		return nil, err
	}
	decisions := &Decisions{s, op}
	runtime.SetFinalizer(decisions, (*Decisions).Close)
	return decisions, nil
}

// Next waits for a decision, or gives [io.EOF] once the sandbox has ended. Cancelling the call loses none.
func (d *Decisions) Next(ctx context.Context) (decision Decision, err error) {
	defer runtime.KeepAlive(d)
	err = d.op.next(ctx, func(e event) error {
		if e.kind == "done" {
			return io.EOF
		}
		return decode(e, &decision)
	})
	return decision, err
}

// Close ends the stream, and leaves the sandbox running.
func (d *Decisions) Close() error {
	d.op.end(errClosed)
	return nil
}

package cloche

import (
	"context"
	"io"
	"sync"
)

// writePiece bounds what one write copies into the library.
const writePiece = 256 << 10

// An event's slices belong to the library.
type event struct {
	kind        string
	json, bytes []byte
}

// An operation is work in the library, and owns any sandbox or process that it makes. It must be ended.
type operation struct {
	ended chan struct{}

	mutex  sync.Mutex
	handle handle
	// why is what every call gives once it has been ended.
	why error
	// Waiters share these, so waits that were cancelled do not pile up in the library.
	eventBell, roomBell chan struct{}
}

// An invocation is an operation's name, its arguments, and a struct of its options or nil.
type invocation struct {
	name      string
	arguments arguments
	options   any
}

type arguments map[string]any

// call runs an operation to its end.
func call[Result any](ctx context.Context, target string, r invocation, onProgress func(Progress)) (Result, error) {
	var result Result
	op, err := begin(ctx, target, r, onProgress, &result)
	if err == nil {
		op.end(errClosed)
	}
	return result, err
}

// begin starts an operation, and waits until it is ready or done.
func begin(ctx context.Context, target string, r invocation, onProgress func(Progress), result any) (*operation, error) {
	op, err := start(ctx, target, r)
	if err != nil {
		return nil, err
	}
	// Deferred, as onProgress may panic.
	isKept := false
	defer func() {
		if !isKept {
			op.end(errClosed)
		}
	}()
	for {
		var progress *Progress
		err := op.next(ctx, func(e event) error {
			if e.kind == "progress" {
				return decode(e, &progress)
			}
			return decode(e, result)
		})
		switch {
		case err != nil:
			return nil, err
		case progress == nil:
			isKept = true
			return op, nil
		case onProgress != nil:
			onProgress(*progress)
		}
	}
}

func start(ctx context.Context, target string, r invocation) (*operation, error) {
	if ctx.Err() != nil {
		return nil, cancelled(ctx)
	}
	json, bytes, err := encode(r)
	if err != nil {
		return nil, err
	}
	if err := load(); err != nil {
		return nil, err
	}
	started := startNative(r.name, target, json, bytes)
	if started == (handle{}) {
		return nil, fault("a call could not be started")
	}
	return &operation{ended: make(chan struct{}), handle: started}, nil
}

// next waits for an event, and lends it to use. An error event is its error.
func (o *operation) next(ctx context.Context, use func(event) error) error {
	for {
		if ctx.Err() != nil {
			return cancelled(ctx)
		}
		bell, err := o.poll(use)
		if bell == nil {
			return err
		}
		o.await(ctx, bell)
	}
}

// poll is next without the wait. If there is no event yet, it gives a bell to wait for.
func (o *operation) poll(use func(event) error) (bell chan struct{}, err error) {
	o.mutex.Lock()
	defer o.mutex.Unlock()
	if o.why != nil {
		return nil, o.why
	}
	result := o.handle.next(func(e event) {
		if e.kind == "error" {
			err = failure(e)
		} else {
			err = use(e)
		}
	})
	if result == taken {
		return nil, err
	}
	return o.retry(result, &o.eventBell)
}

// write waits for room. It gives io.ErrClosedPipe if nothing reads the input any more.
func (o *operation) write(ctx context.Context, bytes []byte) (written int, err error) {
	for written < len(bytes) {
		if ctx.Err() != nil {
			return written, cancelled(ctx)
		}
		piece := bytes[written:]
		if len(piece) > writePiece {
			piece = piece[:writePiece]
		}
		switch bell, err := o.offer(piece); {
		case err != nil:
			return written, err
		case bell != nil:
			o.await(ctx, bell)
		default:
			written += len(piece)
		}
	}
	return written, nil
}

func (o *operation) offer(piece []byte) (bell chan struct{}, err error) {
	o.mutex.Lock()
	defer o.mutex.Unlock()
	if o.why != nil {
		return nil, o.why
	}
	switch result := o.handle.write(piece); result {
	case taken:
		return nil, nil
	case unread:
		return nil, io.ErrClosedPipe
	default:
		return o.retry(result, &o.roomBell)
	}
}

func (o *operation) retry(result attempt, bell *chan struct{}) (chan struct{}, error) {
	if result == later && (*bell == nil || isClosed(*bell)) {
		*bell = bells.hang(o.handle, bell == &o.roomBell)
	}
	if result != later || *bell == nil {
		return nil, fault("the library panicked")
	}
	return *bell, nil
}

func (o *operation) await(ctx context.Context, bell chan struct{}) {
	select {
	case <-bell:
	case <-o.ended:
	case <-ctx.Done():
	}
}

func (o *operation) closeInput() {
	o.mutex.Lock()
	defer o.mutex.Unlock()
	if o.why == nil {
		o.handle.closeInput()
	}
}

// end cancels it and frees it. Only the first call counts.
func (o *operation) end(why error) {
	o.mutex.Lock()
	defer o.mutex.Unlock()
	if o.why == nil {
		o.why = why
		o.handle.free()
		close(o.ended)
	}
}

// endWith ends it when ctx does.
func (o *operation) endWith(ctx context.Context) {
	if ctx.Done() == nil {
		return
	}
	go func() {
		select {
		case <-ctx.Done():
			o.end(cancelled(ctx))
		case <-o.ended:
		}
	}()
}

// interruption says why a stream's buffered bytes are not to be read any more, if they are not.
func (o *operation) interruption(ctx context.Context) error {
	if ctx.Err() != nil {
		return cancelled(ctx)
	}
	o.mutex.Lock()
	defer o.mutex.Unlock()
	return o.why
}

func isClosed(channel chan struct{}) bool {
	select {
	case <-channel:
		return true
	default:
		return false
	}
}

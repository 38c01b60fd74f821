package cloche

import (
	"context"
	"runtime"
)

// Pool keeps sandboxes warm, hands each out once, and makes more in the background.
type Pool struct {
	owner  *operation
	target string
}

// CreatePool starts sandboxes with these options, and returns once size of them are warm. The context covers only
// this call.
func CreatePool(ctx context.Context, size int, options PoolCreateOptions) (*Pool, error) {
	var target string
	owner, err := begin(ctx, "", invocation{"pool.create", arguments{"size": size}, options}, options.OnProgress, &target)
	if err != nil {
		return nil, err
	}
	pool := &Pool{owner, target}
	runtime.SetFinalizer(pool, func(p *Pool) { p.owner.end(errClosed) })
	return pool, nil
}

// Take gives a sandbox that nobody has used. It waits while none is warm; at the limit, until one is closed.
func (p *Pool) Take(ctx context.Context) (*Sandbox, error) {
	defer runtime.KeepAlive(p)
	return open(ctx, p.target, invocation{"pool.take", nil, nil}, nil)
}

// Close is [Pool.CloseContext], waiting as long as it takes. It does nothing to a nil pool.
func (p *Pool) Close() error {
	if p == nil {
		return nil
	}
	return p.CloseContext(context.Background())
}

func onPool[Result any](ctx context.Context, p *Pool, r invocation, onProgress func(Progress)) (Result, error) {
	defer runtime.KeepAlive(p)
	return call[Result](ctx, p.target, r, onProgress)
}

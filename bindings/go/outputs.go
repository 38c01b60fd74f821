package cloche

import (
	"bytes"
	"context"
	"io"
	"sync"
)

const (
	stdout = iota
	stderr
)

// backlog is how much of one channel may be unread before a reader of the other waits.
const backlog = 1 << 20

// outputs splits a command's one queue of events into its two channels. Only a reader takes events, so a
// command that nobody reads is held up.
type outputs struct {
	op *operation

	mutex  sync.Mutex
	unread [2]bytes.Buffer
	// changed, if anyone waits for it, is closed when unread changes.
	changed chan struct{}
}

func (o *outputs) read(ctx context.Context, channel int, into []byte) (n int, err error) {
	err = o.take(ctx, func() bool {
		if o.unread[channel].Len() == 0 {
			return len(into) == 0
		}
		n, _ = o.unread[channel].Read(into)
		return true
	})
	return n, err
}

func (o *outputs) copy(ctx context.Context, writers [2]io.Writer) error {
	var pieces [2]bytes.Buffer
	for {
		// Swapped, so that no lock is held while a writer works.
		err := o.take(ctx, func() bool {
			pieces, o.unread = o.unread, pieces
			return pieces[stdout].Len()+pieces[stderr].Len() > 0
		})
		if err == io.EOF {
			return nil
		}
		for channel, writer := range writers {
			if err == nil && writer != nil {
				_, err = pieces[channel].WriteTo(writer)
			}
			pieces[channel].Reset()
		}
		if err != nil {
			return err
		}
	}
}

// prependTo adds what was taken from the library, but not read, to what the library has collected since.
func (o *outputs) prependTo(output *Output) {
	o.mutex.Lock()
	defer o.mutex.Unlock()
	if unread := o.unread[stdout].Bytes(); len(unread) > 0 {
		output.StdoutBytes = append(unread, output.StdoutBytes...)
		output.Stdout = lossy(output.StdoutBytes)
	}
	if unread := o.unread[stderr].Bytes(); len(unread) > 0 {
		output.StderrBytes = append(unread, output.StderrBytes...)
		output.Stderr = lossy(output.StderrBytes)
	}
	o.unread = [2]bytes.Buffer{}
	o.announce()
}

// take moves events to unread until consume, which runs under the lock, is content. At their end it gives io.EOF.
func (o *outputs) take(ctx context.Context, consume func() bool) error {
	o.mutex.Lock()
	defer o.mutex.Unlock()
	for {
		if err := o.op.interruption(ctx); err != nil {
			return err
		}
		if consume() {
			o.announce()
			return nil
		}
		var bell chan struct{}
		if o.unread[stdout].Len() < backlog && o.unread[stderr].Len() < backlog {
			var err error
			if bell, err = o.op.poll(o.keep); err != nil {
				return err
			} else if bell == nil {
				o.announce()
				continue
			}
		}
		o.await(ctx, bell)
	}
}

func (o *outputs) keep(e event) error {
	switch e.kind {
	case "stdout":
		o.unread[stdout].Write(e.bytes)
	case "stderr":
		o.unread[stderr].Write(e.bytes)
	case "done":
		return io.EOF
	}
	return nil
}

func (o *outputs) await(ctx context.Context, bell chan struct{}) {
	if o.changed == nil {
		o.changed = make(chan struct{})
	}
	changed := o.changed
	o.mutex.Unlock()
	defer o.mutex.Lock()
	select {
	case <-bell:
	case <-changed:
	case <-o.op.ended:
	case <-ctx.Done():
	}
}

func (o *outputs) announce() {
	if o.changed != nil {
		close(o.changed)
		o.changed = nil
	}
}

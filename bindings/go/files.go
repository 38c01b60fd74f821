package cloche

import (
	"bytes"
	"context"
	"io"
	"runtime"
	"sync"
)

// Files is the guest's files. They need no program in the image.
type Files struct{ sandbox *Sandbox }

// Reader streams a file's contents. The context covers every read.
func (f Files) Reader(ctx context.Context, path string) (io.ReadCloser, error) {
	return f.ReaderWith(ctx, path, FilesReaderOptions{})
}

// ReaderWith is [Files.Reader] with options.
func (f Files) ReaderWith(ctx context.Context, path string, options FilesReaderOptions) (io.ReadCloser, error) {
	stream, err := f.stream(ctx, invocation{"files.reader", arguments{"path": path}, options})
	if err != nil {
		return nil, err
	}
	reader := &fileReader{fileStream: stream}
	// As with os.Open, a missing file is this call's error.
	if err := reader.refill(); err != nil && err != io.EOF {
		reader.Close()
		return nil, err
	}
	return reader, nil
}

// Writer creates or overwrites a file, from a stream. The context covers every write. The file is complete, and
// any failure known, only once Close has returned.
func (f Files) Writer(ctx context.Context, path string) (io.WriteCloser, error) {
	return f.WriterWith(ctx, path, FilesWriterOptions{})
}

// WriterWith is [Files.Writer] with options.
func (f Files) WriterWith(ctx context.Context, path string, options FilesWriterOptions) (io.WriteCloser, error) {
	stream, err := f.stream(ctx, invocation{"files.writer", arguments{"path": path}, options})
	if err != nil {
		return nil, err
	}
	return &fileWriter{fileStream: stream}, nil
}

type fileStream struct {
	ctx     context.Context
	sandbox *Sandbox
	op      *operation
}

func (f Files) stream(ctx context.Context, r invocation) (*fileStream, error) {
	op, err := start(ctx, f.sandbox.target, r)
	if err != nil {
		return nil, err
	}
	op.endWith(ctx)
	stream := &fileStream{ctx, f.sandbox, op}
	runtime.SetFinalizer(stream, func(s *fileStream) { s.op.end(errClosed) })
	return stream, nil
}

type fileReader struct {
	*fileStream
	mutex  sync.Mutex
	unread bytes.Buffer
}

func (r *fileReader) Read(into []byte) (int, error) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if err := r.refill(); err != nil {
		return 0, err
	}
	return r.unread.Read(into)
}

func (r *fileReader) refill() error {
	defer runtime.KeepAlive(r.fileStream)
	err := r.op.interruption(r.ctx)
	for err == nil && r.unread.Len() == 0 {
		err = r.op.next(r.ctx, func(e event) error {
			if e.kind == "done" {
				return io.EOF
			}
			r.unread.Write(e.bytes)
			return nil
		})
	}
	return err
}

func (r *fileReader) Close() error {
	r.op.end(errClosed)
	return nil
}

type fileWriter struct {
	*fileStream
	closing sync.Once
	outcome error
}

func (w *fileWriter) Write(bytes []byte) (int, error) {
	defer runtime.KeepAlive(w.fileStream)
	written, err := w.op.write(w.ctx, bytes)
	if err == io.ErrClosedPipe {
		// The operation's result says why it stopped reading.
		if err = w.Close(); err == nil {
			err = errClosed
		}
	}
	return written, err
}

func (w *fileWriter) Close() error {
	defer runtime.KeepAlive(w.fileStream)
	w.closing.Do(func() {
		// What was cut short must not look complete to the guest.
		if w.ctx.Err() == nil {
			w.op.closeInput()
		}
		w.outcome = w.op.next(w.ctx, func(event) error { return nil })
		if w.outcome != nil {
			w.op.end(w.outcome)
		}
		w.op.end(errClosed)
	})
	return w.outcome
}

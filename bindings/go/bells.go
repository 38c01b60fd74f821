package cloche

import (
	"bufio"
	"encoding/binary"
	"io"
	"os"
	"sync"
)

// bells lets goroutines wait for the library without a thread each: it writes a token to one pipe, which one
// goroutine reads through Go's poller.
var bells = bellBoard{waiting: map[uint64]chan struct{}{}}

type bellBoard struct {
	// pipe is kept so that its finalizer never closes the descriptor.
	pipe       *os.File
	descriptor uintptr

	mutex   sync.Mutex
	last    uint64
	waiting map[uint64]chan struct{}
}

func (b *bellBoard) open() error {
	tokens, pipe, err := os.Pipe()
	if err != nil {
		return err
	}
	// Fd makes this end blocking, so a full pipe loses no token.
	b.pipe, b.descriptor = pipe, pipe.Fd()
	go func() {
		var token [8]byte
		for reader := bufio.NewReader(tokens); ; {
			if _, err := io.ReadFull(reader, token[:]); err != nil {
				panic("cloche: something closed this package's pipe: " + err.Error())
			}
			b.ring(binary.LittleEndian.Uint64(token[:]))
		}
	}()
	return nil
}

// hang gives a channel that is closed once the operation has an event, or room; or nil after a fault.
func (b *bellBoard) hang(operation handle, forRoom bool) chan struct{} {
	bell := make(chan struct{})
	b.mutex.Lock()
	b.last++
	token := b.last
	b.waiting[token] = bell
	b.mutex.Unlock()
	if !operation.watch(forRoom, b.descriptor, token) {
		b.ring(token)
		return nil
	}
	return bell
}

func (b *bellBoard) ring(token uint64) {
	b.mutex.Lock()
	defer b.mutex.Unlock()
	if bell, ok := b.waiting[token]; ok {
		delete(b.waiting, token)
		close(bell)
	}
}

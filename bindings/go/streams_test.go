package cloche_test

import (
	"bytes"
	"io"
	"math/rand"
	"os"
	"sync"
	"testing"
	"testing/iotest"
	"time"

	"cloche.invalid/cloche"
)

func noise(length int) []byte {
	raw := make([]byte, length)
	rand.New(rand.NewSource(7)).Read(raw)
	return raw
}

func TestBytesPassExactlyThroughAllThreeStreamsAtOnce(t *testing.T) {
	sent := noise(8 << 20)
	command := []string{"sh", "-c", "tee /tmp/copy; cat /tmp/copy >&2"}
	process := must(create(t).SpawnWith(background, command, cloche.SpawnOptions{StdinPiped: true}))
	defer process.Close()
	go func() { must(process.Stdin().Write(sent)); process.Stdin().Close() }()
	stderr := make(chan []byte)
	go func() { stderr <- must(io.ReadAll(process.Stderr())) }()
	if !bytes.Equal(must(io.ReadAll(process.Stdout())), sent) || !bytes.Equal(<-stderr, sent) {
		t.Fatal("the bytes changed")
	}
}

func TestFilesAreReadersAndWriters(t *testing.T) {
	files, sent := create(t).Files(), noise(600_000)
	writer := must(files.Writer(background, "/tmp/noise"))
	must(writer.Write(sent))
	check(writer.Close())
	_, err := writer.Write(sent)
	wantError(t, err, os.ErrClosed)
	reader := must(files.Reader(background, "/tmp/noise"))
	defer reader.Close()
	check(iotest.TestReader(reader, sent))

	_, err = files.Reader(background, "/tmp/missing")
	wantError(t, err, cloche.ErrFileNotFound, "/tmp/missing")
	_, err = must(files.Writer(background, "/usr/read-only")).Write(make([]byte, 64<<20))
	wantError(t, err, cloche.ErrFileFailed)
}

func TestUnreadOutputHoldsTheCommandUp(t *testing.T) {
	const length = 64 << 20
	process := must(create(t).Spawn(background, "sh", "-c", "head -c 64M /dev/zero >&2; echo end"))
	defer process.Close()
	// A reader of one channel must not gather the other without bound.
	stdout := make(chan []byte, 1)
	go func() { stdout <- must(io.ReadAll(process.Stdout())) }()
	select {
	case <-stdout:
		t.Fatal("all of stderr was buffered")
	case <-time.After(2 * time.Second):
	}
	if read := must(io.Copy(io.Discard, process.Stderr())); read != length {
		t.Fatalf("read %d bytes", read)
	}
	wantText(t, string(<-stdout), "end")
}

func TestUnreadInputHoldsTheWriterUp(t *testing.T) {
	process := must(create(t).SpawnWith(background, []string{"sleep", "999"}, cloche.SpawnOptions{StdinPiped: true}))
	time.AfterFunc(time.Second, func() { process.Kill(background) })
	written, err := process.Stdin().Write(make([]byte, 64<<20))
	wantError(t, err, io.ErrClosedPipe)
	if written > 8<<20 {
		t.Fatalf("%d bytes were taken", written)
	}
}

func TestOutputHasWhatAReadLeftBehind(t *testing.T) {
	process := must(create(t).Spawn(background, "sh", "-c", "printf err >&2; sleep 0.1; printf 'aé'"))
	must(process.Stdout().Read(make([]byte, 1)))
	if output := must(process.Output(background)); output.Stdout != "é" || output.Stderr != "err" {
		t.Fatalf("%+v", output)
	}
}

func TestWaitingCallsHoldNoThreads(t *testing.T) {
	const calls = 200
	process := must(create(t).Spawn(background, "sleep", "999"))
	before := ownStatus("Threads")
	var waiters sync.WaitGroup
	for i := 0; i < calls; i++ {
		waiters.Add(1)
		go func() { defer waiters.Done(); must(process.Wait(background)) }()
	}
	<-soon().Done()
	if grown := ownStatus("Threads") - before; grown > calls/2 {
		t.Errorf("%d calls made %d threads", calls, grown)
	}
	check(process.Kill(background))
	waiters.Wait()
}

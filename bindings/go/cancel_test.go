package cloche_test

import (
	"context"
	"io"
	"os"
	"testing"
	"time"

	"cloche.invalid/cloche"
)

func TestACallThatIsAlreadyCancelledDoesNothing(t *testing.T) {
	sandbox := create(t)
	ctx, cancel := context.WithCancel(background)
	cancel()
	_, err := cloche.Create(ctx, cloche.Options{})
	wantError(t, err, context.Canceled)
	_, err = sandbox.Exec(ctx, "touch", "/tmp/ran")
	wantError(t, err, cloche.ErrCancelled)
	_, err = sandbox.Files().Stat(background, "/tmp/ran")
	wantError(t, err, os.ErrNotExist)
}

func TestCancellingCreateAtAnyMomentLeavesNoProcess(t *testing.T) {
	cancelled := 0
	for wait := 100 * time.Microsecond; ; wait += wait / 2 {
		ctx, cancel := context.WithTimeout(background, wait)
		sandbox, err := cloche.Create(ctx, cloche.Options{})
		cancel()
		if err == nil {
			// The context covered only the call.
			must(sandbox.Exec(background, "true"))
			check(sandbox.Close())
			break
		}
		wantError(t, err, context.DeadlineExceeded)
		cancelled++
	}
	if cancelled == 0 {
		t.Fatal("no call was cancelled")
	}
	eventually(t, "no child is left", func() bool { return len(descendants(os.Getpid())) == 0 })
}

func TestCancellingExecKillsItsCommand(t *testing.T) {
	sandbox := create(t)
	_, err := sandbox.Exec(soon(), "flock", "/tmp/lock", "sleep", "999")
	wantError(t, err, context.Canceled)
	wantUnlocked(t, sandbox)
}

func TestTheContextOfASpawnEndsItsReadsItsWritesAndItsCommand(t *testing.T) {
	sandbox := create(t)
	ctx, cancel := context.WithCancel(background)
	defer cancel()
	process := must(sandbox.SpawnWith(ctx, []string{"flock", "/tmp/lock", "sleep", "999"}, cloche.SpawnOptions{StdinPiped: true}))
	errs := make(chan error)
	go func() { _, err := process.Stdout().Read(make([]byte, 1)); errs <- err }()
	go func() { _, err := process.Stdin().Write(make([]byte, 64<<20)); errs <- err }()
	go func() { _, err := process.Wait(background); errs <- err }()
	<-soon().Done()
	cancel()
	for i := 0; i < 3; i++ {
		wantError(t, <-errs, context.Canceled)
	}
	wantUnlocked(t, sandbox)
}

func TestCancellingStreamLeavesTheCommandRunning(t *testing.T) {
	process := must(create(t).SpawnWith(background, []string{"cat"}, cloche.SpawnOptions{StdinPiped: true}))
	_, err := process.Stream(soon(), nil, nil)
	wantError(t, err, context.Canceled)
	must(io.WriteString(process.Stdin(), "still here"))
	check(process.Stdin().Close())
	wantText(t, string(must(io.ReadAll(process.Stdout()))), "still here")
}

func TestCancellingAFileStream(t *testing.T) {
	sandbox := create(t)
	must(sandbox.Exec(background, "truncate", "-s", "100M", "/tmp/large"))
	ctx, cancel := context.WithCancel(background)
	reader, writer := must(sandbox.Files().Reader(ctx, "/tmp/large")), must(sandbox.Files().Writer(ctx, "/tmp/new"))
	must(io.CopyN(writer, reader, 10))
	cancel()
	_, err := reader.Read(make([]byte, 1))
	wantError(t, err, context.Canceled)
	_, err = writer.Write([]byte("more"))
	wantError(t, err, context.Canceled)
	wantError(t, writer.Close(), context.Canceled)
}

func TestACancelledWaitLosesNoDecision(t *testing.T) {
	sandbox := create(t)
	decisions := must(sandbox.Decisions(background))
	defer decisions.Close()
	_, err := decisions.Next(soon())
	wantError(t, err, context.Canceled)
	must(sandbox.Exec(background, "curl", "-s", "http://denied.test/"))
	wantText(t, must(decisions.Next(background)).Host, "denied.test")
}

func wantUnlocked(t *testing.T, sandbox *cloche.Sandbox) {
	t.Helper()
	if !must(sandbox.Exec(background, "flock", "-w", "60", "/tmp/lock", "true")).Success {
		t.Fatal("the command still runs")
	}
}

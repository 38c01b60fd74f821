package cloche_test

import (
	"bufio"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"strconv"
	"sync"
	"syscall"
	"testing"
	"time"

	"cloche.invalid/cloche"
)

func collect() {
	for i := 0; i < 3; i++ {
		runtime.GC()
		time.Sleep(20 * time.Millisecond)
	}
}

func TestAKilledOwnerLeavesNoProcess(t *testing.T) {
	command := owner()
	defer must(command.StdinPipe()).Close()
	said := bufio.NewReader(must(command.StdoutPipe()))
	check(command.Start())
	wantText(t, must(said.ReadString('\n')), "<nil>")
	started := descendants(command.Process.Pid)
	check(command.Process.Kill())
	command.Wait()
	if len(started) < 3 {
		t.Fatalf("only %v were running", started)
	}
	for _, pid := range started {
		eventually(t, "they are gone", func() bool { state := status(pid, "State"); return state == "" || state == "Z" })
	}
}

func TestASandboxEndsOnlyOnceNothingUsesIt(t *testing.T) {
	stdout := func() io.Reader {
		sandbox := must(cloche.Create(background, cloche.Options{}))
		// This process is forgotten at once, and must run on.
		must(sandbox.Spawn(background, "sh", "-c", "sleep 1; head -c 9M /dev/zero; touch /tmp/done; sleep 999"))
		return must(sandbox.Spawn(background, "timeout", "60", "sh", "-c", "until ls /tmp/done; do sleep 0.1; done 2>&-")).Stdout()
	}()
	collect()
	wantText(t, string(must(io.ReadAll(stdout))), "/tmp/done")
	eventually(t, "the sandbox has ended", func() bool { collect(); return len(descendants(os.Getpid())) == 0 })
}

func TestACallKeepsItsSandbox(t *testing.T) {
	go collect()
	if !must(must(cloche.Create(background, cloche.Options{})).Exec(background, "sleep", "0.5")).Success {
		t.Fatal("the command was killed")
	}
	eventually(t, "the sandbox has ended", func() bool { collect(); return len(descendants(os.Getpid())) == 0 })
}

func TestSIGPIPEOnTheLibrarysThreadsIsHarmless(t *testing.T) {
	sandbox, signalled := create(t), 0
	for _, thread := range must(filepath.Glob("/proc/self/task/*")) {
		if name, _ := os.ReadFile(thread + "/comm"); string(name) == "cloche\n" {
			syscall.Tgkill(os.Getpid(), must(strconv.Atoi(filepath.Base(thread))), syscall.SIGPIPE)
			signalled++
		}
	}
	if signalled == 0 {
		t.Fatal("the library has no thread")
	}
	if output := must(sandbox.Exec(background, "sh", "-c", "kill -PIPE $$")); output.Signal != int(syscall.SIGPIPE) {
		t.Fatalf("the guest does not get it: %+v", output)
	}
}

func TestAThousandSandboxesLeakNothing(t *testing.T) {
	if testing.Short() {
		t.Skip("`check` runs it without the race detector")
	}
	cycle := func(count int) (descriptors, goroutines, kibibytes int) {
		var workers sync.WaitGroup
		for worker := 0; worker < 4; worker++ {
			workers.Add(1)
			go func() {
				defer workers.Done()
				for i := 0; i < count/4; i++ {
					check(must(cloche.Create(background, cloche.Options{})).Close())
				}
			}()
		}
		workers.Wait()
		eventually(t, "no child is left", func() bool { return len(descendants(os.Getpid())) == 0 })
		descriptors = len(must(os.ReadDir("/proc/self/fd")))
		collect()
		debug.FreeOSMemory()
		return descriptors, runtime.NumGoroutine(), ownStatus("RssAnon")
	}
	descriptors, goroutines, memory := cycle(100)
	// In equal batches: what waits for the collector raises malloc's high-water mark, and is no leak.
	var laterDescriptors, laterGoroutines, laterMemory int
	for batch := 0; batch < 10; batch++ {
		laterDescriptors, laterGoroutines, laterMemory = cycle(100)
	}
	t.Logf("descriptors %d, %d; goroutines %d, %d; KiB %d, %d", descriptors, laterDescriptors, goroutines, laterGoroutines, memory, laterMemory)
	if laterDescriptors > descriptors || laterGoroutines > goroutines || laterMemory > memory+4<<10 {
		t.Fail()
	}
}

package cloche_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"cloche.invalid/cloche"
)

// patience only keeps a failure from hanging.
const patience = time.Minute

var background = context.Background()

// TestMain also runs the programs that the tests start, each named by the one argument.
func TestMain(m *testing.M) {
	switch os.Args[len(os.Args)-1] {
	case "player":
		play()
	case "owner":
		sandbox, err := cloche.Create(background, cloche.Options{})
		if err == nil {
			_, err = sandbox.Spawn(background, "sleep", "999")
		}
		fmt.Println(err)
		os.Stdin.Read(make([]byte, 1))
		sandbox.Close()
	default:
		os.Exit(m.Run())
	}
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func create(t *testing.T) *cloche.Sandbox {
	sandbox := must(cloche.Create(background, cloche.Options{}))
	t.Cleanup(func() { check(sandbox.Close()) })
	return sandbox
}

func owner(env ...string) *exec.Cmd {
	command := exec.Command(must(os.Executable()), "owner")
	command.Env = append(os.Environ(), env...)
	return command
}

func wantError(t *testing.T, err, wanted error, words ...string) {
	t.Helper()
	if !errors.Is(err, wanted) {
		t.Fatalf("got %v, not %v", err, wanted)
	}
	wantText(t, err.Error(), words...)
}

func wantText(t *testing.T, text string, words ...string) {
	t.Helper()
	for _, word := range words {
		if !strings.Contains(text, word) {
			t.Fatalf("%q lacks %q", text, word)
		}
	}
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for start := time.Now(); !holds(); time.Sleep(10 * time.Millisecond) {
		if time.Since(start) > patience {
			t.Fatal("waited in vain until " + what)
		}
	}
}

// soon is cancelled while the call that gets it waits.
func soon() context.Context {
	ctx, cancel := context.WithCancel(background)
	time.AfterFunc(300*time.Millisecond, cancel)
	return ctx
}

// descendants includes those that have ended and were not reaped.
func descendants(pid int) (all []int) {
	for _, path := range must(filepath.Glob("/proc/[0-9]*")) {
		if child := must(strconv.Atoi(filepath.Base(path))); status(child, "PPid") == strconv.Itoa(pid) {
			all = append(append(all, child), descendants(child)...)
		}
	}
	return all
}

// status is empty once the process is gone.
func status(pid int, key string) string {
	text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	if _, rest, ok := strings.Cut(string(text), "\n"+key+":"); ok {
		return strings.Fields(rest)[0]
	}
	return ""
}

func ownStatus(key string) int { return must(strconv.Atoi(status(os.Getpid(), key))) }

package cloche

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
)

const libraryName = "libcloche_native.so"

var library struct {
	sync.Mutex
	isLoaded bool
}

// load finds and opens the library. After a failure the next call tries again.
func load() error {
	library.Lock()
	defer library.Unlock()
	if library.isLoaded {
		return nil
	}
	path, err := findLibrary()
	if err != nil {
		return err
	}
	if err := openLibrary(path); err != nil {
		return runtimeMissing(fmt.Sprintf("%q cannot be used: %v", path, err))
	}
	if err := bells.open(); err != nil {
		return &Error{Code: ErrIO, Message: "cannot make a pipe: " + err.Error(), Hint: "raise `ulimit -n`", cause: err}
	}
	library.isLoaded = true
	return nil
}

// findLibrary looks where the library itself looks for the rest of the runtime.
func findLibrary() (string, error) {
	type place struct{ name, folder string }
	places := []place{{"CLOCHE_RUNTIME", os.Getenv("CLOCHE_RUNTIME")}}
	if places[0].folder == "" {
		places = []place{
			{"beside this program", realFolder(os.Executable())},
			{"beside `cloche` on PATH", realFolder(exec.LookPath("cloche"))},
		}
	}
	var tried []string
	for _, place := range places {
		// Given a bare name, dlopen would search elsewhere.
		folder, err := filepath.Abs(place.folder)
		if place.folder == "" || err != nil {
			tried = append(tried, place.name+", there is no such folder")
			continue
		}
		path := filepath.Join(folder, libraryName)
		if _, err := os.Stat(path); err == nil {
			return path, nil
		}
		tried = append(tried, fmt.Sprintf("%s, %q has no `%s`", place.name, folder, libraryName))
	}
	return "", runtimeMissing("cloche's runtime was not found: " + strings.Join(tried, "; "))
}

func realFolder(program string, err error) string {
	if err == nil {
		program, err = filepath.EvalSymlinks(program)
	}
	if err != nil {
		return ""
	}
	return filepath.Dir(program)
}

func runtimeMissing(message string) error {
	hint := "run `make install` in cloche " + Version + ", or unpack its runtime archive and set CLOCHE_RUNTIME to the folder that holds " + libraryName
	return &Error{Code: ErrRuntimeMissing, Message: message, Hint: hint}
}

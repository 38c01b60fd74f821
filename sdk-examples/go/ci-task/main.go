// Runs a command on a copy of a folder, streams its output, shows what it changed, and exits as it did.
//
//	ci-task FOLDER COMMAND...
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"time"

	"cloche.invalid/cloche"
)

func main() {
	if len(os.Args) < 3 {
		log.Fatal("usage: ci-task FOLDER COMMAND...")
	}
	ctx := context.Background()
	sandbox, err := cloche.Create(ctx, cloche.Options{
		Workspace: &cloche.Workspace{Path: os.Args[1], Hide: []string{".env"}},
		Timeout:   10 * time.Minute,
	})
	check(err)

	process, err := sandbox.Spawn(ctx, os.Args[2:]...)
	check(err)
	status, err := process.Stream(ctx, os.Stdout, os.Stderr)
	check(err)

	check(sandbox.Close())
	diff, err := sandbox.Diff(ctx) // sandbox.Apply would write it to the folder.
	check(err)
	fmt.Print(diff)
	os.Exit(status.ExitCode)
}

// The sandbox ends with the program.
func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

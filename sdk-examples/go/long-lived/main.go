// Runs a script in a sandbox that outlives this program, and is made on first use.
//
//	long-lived dev 'echo >>~/runs; wc -l <~/runs'
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"time"

	"cloche.invalid/cloche"
)

func main() {
	if len(os.Args) != 3 {
		log.Fatal("usage: long-lived NAME SCRIPT")
	}
	ctx := context.Background()
	sandbox, err := findOrMake(ctx, os.Args[1])
	if err != nil {
		log.Fatal(err)
	}
	defer sandbox.Close() // This only disconnects; cloche.Sandboxes.Remove ends it.

	output, err := sandbox.Exec(ctx, "sh", "-c", os.Args[2])
	if err != nil {
		log.Fatal(err)
	}
	fmt.Print(output.Stdout)
}

func findOrMake(ctx context.Context, name string) (*cloche.Sandbox, error) {
	// Start does nothing if it is running.
	if err := cloche.Sandboxes.Start(ctx, name); errors.Is(err, cloche.ErrSandboxNotFound) {
		return cloche.Create(ctx, cloche.Options{Detach: true, Name: name, IdleTimeout: time.Hour})
	} else if err != nil {
		return nil, err
	}
	return cloche.Connect(ctx, name)
}

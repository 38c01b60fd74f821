// Package cloche runs untrusted code in a microVM.
//
//	sandbox, err := cloche.Create(ctx, cloche.Options{Image: "python:3.13", Allow: []string{"api.github.com"}})
//	if err != nil {
//		return err
//	}
//	defer sandbox.Close()
//	output, err := sandbox.Exec(ctx, "python3", "-c", code)
//
// A method that has options comes in two forms, such as Exec and ExecWith. An option with its zero value
// is not set. A slice that is empty but not nil is set.
//
// The package loads libcloche_native.so from the folder of cloche's runtime: CLOCHE_RUNTIME alone if that
// is set, else beside the program, else beside cloche on PATH.
//
// All types are safe for concurrent use.
package cloche

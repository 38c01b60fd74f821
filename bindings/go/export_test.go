package cloche

import "context"

// Panic asks the library to panic, which no public method can.
func Panic(ctx context.Context) error {
	_, err := call[struct{}](ctx, "", invocation{name: "self_test.panic"}, nil)
	return err
}

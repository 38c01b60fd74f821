package cloche

import (
	"context"
	"io/fs"
)

// Error is every error of this package's, but for [io.EOF] and those of your own writers. All its text is safe
// to print.
//
// [errors.Is] matches it with its code, such as [ErrFileNotFound], and with the error of a context that
// cancelled the call.
type Error struct {
	Code ErrorCode `json:"code"`

	// What is wrong.
	Message string `json:"message"`

	// What to do about it.
	Hint string `json:"hint"`

	// The end of the guest's console, where that helps.
	Console string `json:"console,omitempty"`

	cause error
}

func (e *Error) Error() string {
	if e.Hint == "" {
		return "cloche: " + e.Message
	}
	return "cloche: " + e.Message + " (hint: " + e.Hint + ")"
}

// Is reports whether target is its code. [ErrFileNotFound] is also [fs.ErrNotExist].
func (e *Error) Is(target error) bool {
	return target == error(e.Code) || target == fs.ErrNotExist && e.Code == ErrFileNotFound
}

// Unwrap gives the error of Go's that caused it, if one did.
func (e *Error) Unwrap() error { return e.cause }

func (c ErrorCode) Error() string { return string(c) }

var errClosed error = &Error{Code: ErrClosed, Message: "it was closed", Hint: "close it after its last use", cause: fs.ErrClosed}

func failure(e event) error {
	var failed Error
	if err := decode(e, &failed); err != nil {
		return err
	}
	return &failed
}

func cancelled(ctx context.Context) error {
	return &Error{Code: ErrCancelled, Message: "the call was cancelled: " + ctx.Err().Error(), cause: ctx.Err()}
}

func invalid(message, hint string) error {
	return &Error{Code: ErrInvalidArgument, Message: message, Hint: hint}
}

func fault(what string) error {
	return &Error{Code: ErrInternal, Message: "cloche has a fault: " + what, Hint: "please report it, with this message"}
}

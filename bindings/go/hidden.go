package cloche

import (
	"fmt"
	"io"
)

// Hidden is text, such as a secret's value, that is never printed. Its zero value is not set.
type Hidden struct {
	// A pointer, as fmt prints a value in an unexported field without asking it.
	text *string
}

// Hide wraps text. Nothing gives it back.
func Hide(text string) Hidden { return Hidden{&text} }

func (Hidden) String() string { return "[hidden]" }

// Format prints the same for every verb.
func (h Hidden) Format(to fmt.State, _ rune) { io.WriteString(to, h.String()) }

// MarshalText keeps the text out of JSON and structured logs.
func (h Hidden) MarshalText() ([]byte, error) { return []byte(h.String()), nil }

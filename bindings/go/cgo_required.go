//go:build !cgo

package cloche

// The compiler's first error then names the remedy.
var _ = cloche_needs_a_C_compiler_and_CGO_ENABLED_set_to_1

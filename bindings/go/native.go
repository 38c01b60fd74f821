package cloche

/*
#cgo linux LDFLAGS: -ldl
#include <dlfcn.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

// These mirror bindings/native/src/c.rs.
typedef struct { const void *start; size_t length; } span;
typedef struct { void *owner; span kind, json, bytes; } lent_event;
static struct {
	void *(*start)(span, span, span, span);
	int32_t (*next)(void *, lent_event *);
	void (*free_event)(void *);
	int32_t (*write)(void *, span);
	bool (*watch)(void *, bool, int, uint64_t);
	void (*close_input)(void *);
	void (*free)(void *);
} native;

// dlerror belongs to a thread, so it is read in the same call.
static void *open_library(const char *path, span *release, char *why, size_t room) {
	void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
	span (*version)(void) = library ? dlsym(library, "cloche_version") : NULL;
	if (version) {
		*release = version();
		return library;
	}
	snprintf(why, room, "%s", dlerror());
	if (library) dlclose(library);
	return NULL;
}

#define BIND(name) (native.name = dlsym(library, "cloche_" #name))
static bool bind_library(void *library) {
	return BIND(start) && BIND(next) && BIND(free_event) && BIND(write) && BIND(watch) && BIND(close_input) && BIND(free);
}

// A SIGPIPE on one of the library's threads would end the program, unless Go finds a handler to pass it to when it
// starts. Blocking the signal there instead would block it in the programs that those threads start.
static void overlook(int signal) { (void)signal; }
__attribute__((constructor)) static void overlook_sigpipe(void) {
	struct sigaction before, action = {.sa_handler = overlook, .sa_flags = SA_ONSTACK | SA_RESTART};
	if (sigaction(SIGPIPE, NULL, &before) == 0 && before.sa_handler == SIG_DFL) sigaction(SIGPIPE, &action, NULL);
}

static span text(_GoString_ s) { return (span){_GoStringPtr(s), _GoStringLen(s)}; }

static void *native_start(_GoString_ name, _GoString_ target, void *json, size_t json_length, void *bytes, size_t length) {
	return native.start(text(name), text(target), (span){json, json_length}, (span){bytes, length});
}
static int32_t native_next(void *operation, lent_event *event) { return native.next(operation, event); }
static void native_free_event(void *owner) { native.free_event(owner); }
static int32_t native_write(void *operation, void *bytes, size_t length) { return native.write(operation, (span){bytes, length}); }
static bool native_watch(void *operation, bool for_room, int pipe, uint64_t token) { return native.watch(operation, for_room, pipe, token); }
static void native_close_input(void *operation) { native.close_input(operation); }
static void native_free(void *operation) { native.free(operation); }
*/
import "C"

import (
	"errors"
	"fmt"
	"unsafe"
)

// A handle is an operation in the library. None of its methods waits.
type handle struct{ pointer unsafe.Pointer }

// An attempt is what became of a read or a write.
type attempt int32

const (
	panicked attempt = iota - 1
	later
	taken
	unread
)

func openLibrary(path string) error {
	var release C.span
	var why [512]C.char
	name := append([]byte(path), 0)
	library := C.open_library((*C.char)(address(name)), &release, &why[0], C.size_t(len(why)))
	if library == nil {
		return errors.New(C.GoString(&why[0]))
	}
	if found := string(borrow(release)); found != Version {
		C.dlclose(library)
		return fmt.Errorf("it is of release %q, and this package of %q", found, Version)
	}
	if !C.bind_library(library) {
		C.dlclose(library)
		return errors.New("it lacks one of cloche's functions")
	}
	return nil
}

func startNative(name, target string, json, bytes []byte) handle {
	return handle{C.native_start(name, target, address(json), C.size_t(len(json)), address(bytes), C.size_t(len(bytes)))}
}

// next lends the next event to use, which must keep none of its slices.
func (h handle) next(use func(event)) attempt {
	var lent C.lent_event
	result := attempt(C.native_next(h.pointer, &lent))
	if result == taken {
		defer C.native_free_event(lent.owner)
		use(event{string(borrow(lent.kind)), borrow(lent.json), borrow(lent.bytes)})
	}
	return result
}

func (h handle) write(bytes []byte) attempt {
	return attempt(C.native_write(h.pointer, address(bytes), C.size_t(len(bytes))))
}

func (h handle) watch(forRoom bool, pipe uintptr, token uint64) bool {
	return bool(C.native_watch(h.pointer, C.bool(forRoom), C.int(pipe), C.uint64_t(token)))
}

func (h handle) closeInput() { C.native_close_input(h.pointer) }

func (h handle) free() { C.native_free(h.pointer) }

// address is sound to pass to the library, which keeps no pointer after a call.
func address(bytes []byte) unsafe.Pointer {
	if len(bytes) == 0 {
		return nil
	}
	return unsafe.Pointer(&bytes[0])
}

// borrow is sound while the library keeps the span: until its event is freed, or the library is closed.
func borrow(span C.span) []byte {
	return unsafe.Slice((*byte)(span.start), span.length)
}

package cloche_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"cloche.invalid/cloche"
)

func TestAFailedSearchListsEveryPlace(t *testing.T) {
	empty := t.TempDir()
	check(os.WriteFile(empty+"/cloche", nil, 0o755))
	said := string(must(owner("CLOCHE_RUNTIME=", "PATH="+empty).Output()))
	wantText(t, said, filepath.Dir(must(os.Executable())), empty, "libcloche_native.so", "hint:")
}

func TestTheLibraryIsBesideTheRealCloche(t *testing.T) {
	links := t.TempDir()
	check(os.Symlink(must(filepath.Abs(os.Getenv("CLOCHE_RUNTIME")+"/cloche")), links+"/cloche"))
	path := "PATH=" + links + ":" + os.Getenv("PATH")
	wantText(t, string(must(owner("CLOCHE_RUNTIME=", path).Output())), "<nil>")
	wantText(t, string(must(owner("CLOCHE_RUNTIME="+links, path).Output())), "not found: CLOCHE_RUNTIME")
}

func TestALibraryOfAnotherReleaseIsRefused(t *testing.T) {
	folder := t.TempDir()
	compile := exec.Command("cc", "-shared", "-fPIC", "-xc", "-", "-o", folder+"/libcloche_native.so")
	compile.Stdin = strings.NewReader(`struct span { char *start; long length; } cloche_version(void) { return (struct span){"9.9.9", 5}; }`)
	check(compile.Run())
	wantText(t, string(must(owner("CLOCHE_RUNTIME="+folder).Output())), "9.9.9", cloche.Version)
}

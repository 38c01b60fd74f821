package cloche_test

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"
	"time"

	"cloche.invalid/cloche"
)

func TestAHiddenValueNeverPrints(t *testing.T) {
	secret := cloche.Secret{Name: "KEY", Value: cloche.Hide("marigold")}
	printed := string(must(json.Marshal(secret)))
	for _, verb := range strings.Fields("%v %+v %#v %s %q %d %p %w") {
		for _, holder := range []any{secret.Value, &secret, struct{ private cloche.Secret }{secret}} {
			printed += fmt.Sprintf(verb, holder)
		}
	}
	wantText(t, printed, "KEY", "[hidden]")
	if strings.Contains(printed, "marigold") {
		t.Fatal(printed)
	}
}

func TestBadValuesAreRefusedAndNotQuoted(t *testing.T) {
	for place, options := range map[string]cloche.Options{
		"`allow[1]`":         {Allow: []string{"a.test", "marigold\xff"}},
		"`env`":              {Env: map[string]string{"marigold\xff": ""}},
		"`secrets[0].value`": {Secrets: []cloche.Secret{{Name: "KEY", Value: cloche.Hide("marigold\xff")}}},
		"`Hide`":             {Workspace: &cloche.Workspace{Short: "marigold", Hide: []string{".env"}}},
		"`timeout`":          {Timeout: -time.Second},
	} {
		_, err := cloche.Create(background, options)
		wantError(t, err, cloche.ErrInvalidArgument, place)
		if strings.Contains(err.Error(), "marigold") {
			t.Fatal(err)
		}
	}
	wantError(t, create(t).RotateSecret(background, "KEY", cloche.Hidden{}), cloche.ErrInvalidArgument, "cloche.Hide")
}

func TestTextReplacesEachBrokenSequence(t *testing.T) {
	output := must(create(t).Exec(background, "printf", `\377\376a\342\202b\357\277\275\360\237`))
	if output.Stdout != "\uFFFD\uFFFDa\uFFFDb\uFFFD\uFFFD" {
		t.Fatalf("%q", output.Stdout)
	}
}

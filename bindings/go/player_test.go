package cloche_test

import (
	"bytes"
	"context"
	"encoding/hex"
	"encoding/json"
	"errors"
	"io"
	"os"
	"reflect"
	"strings"
	"time"

	"cloche.invalid/cloche"
)

type object = map[string]any

// player makes the calls of tests/sdk/scenario.py, through the public interface.
type player struct {
	sandbox   *cloche.Sandbox
	pool      *cloche.Pool
	process   *cloche.Process
	decisions *cloche.Decisions
	progress  []string
}

type step struct {
	Call        string
	Arguments   []any
	Options     object
	CancelAfter float64 `json:"cancel_after"`
}

func play() {
	var p player
	for steps := json.NewDecoder(os.Stdin); steps.More(); {
		var s step
		check(steps.Decode(&s))
		ctx, cancel := context.WithCancel(context.Background())
		// Otherwise it stays alive: that of a spawn covers the command's life.
		if s.CancelAfter > 0 {
			time.AfterFunc(seconds(s.CancelAfter), cancel)
		}
		_ = cancel
		p.progress = []string{}
		result, err := p.perform(ctx, s)
		reply := object{"progress": p.progress}
		var failure *cloche.Error
		switch {
		case errors.Is(err, context.Canceled):
			reply["cancelled"] = true
		case errors.As(err, &failure):
			reply["error"] = failure
		default:
			check(err)
			reply["result"] = toWire(reflect.ValueOf(result))
		}
		check(json.NewEncoder(os.Stdout).Encode(reply))
	}
}

func (p *player) perform(ctx context.Context, s step) (result any, err error) {
	switch s.Call {
	case "sandbox.close":
		return nil, p.sandbox.Close()
	case "sandbox.on_approval":
		go p.sandbox.OnApproval(ctx, func(approval cloche.Approval) cloche.Reply {
			return cloche.Reply(strings.TrimPrefix(approval.Path, "/"))
		})
		return nil, nil
	case "pool.close":
		return nil, p.pool.Close()
	case "process.close":
		return nil, p.process.Close()
	case "process.close_stdin":
		return nil, p.process.Stdin().Close()
	case "process.write":
		_, err = p.process.Stdin().Write(unhex(s.Arguments[0]))
		return nil, err
	case "process.read_until":
		stdout, stderr := &until{text: s.Arguments[0].(string)}, &bytes.Buffer{}
		if _, err = p.process.Stream(ctx, stdout, stderr); err == errFound {
			err = nil
		}
		return object{"stdout": stdout.bytes, "stderr": stderr.Bytes()}, err
	case "decisions.next":
		if result, err = p.decisions.Next(ctx); err == io.EOF {
			return nil, nil
		}
		return result, err
	case "files.writer":
		writer, err := p.sandbox.Files().Writer(ctx, s.Arguments[0].(string))
		if err == nil {
			_, err = writer.Write(unhex(s.Arguments[1]))
		}
		if err != nil {
			return nil, err
		}
		return nil, writer.Close()
	case "self_test.panic":
		return nil, cloche.Panic(ctx)
	}
	if result, err = p.invoke(ctx, p.method(s), s); err != nil {
		return nil, err
	}
	switch made := result.(type) {
	case *cloche.Sandbox:
		p.sandbox, result = made, made.Info()
	case *cloche.Pool:
		p.pool, result = made, nil
	case *cloche.Process:
		p.process, result = made, nil
	case *cloche.Decisions:
		p.decisions, result = made, nil
	case io.ReadCloser:
		defer made.Close()
		return io.ReadAll(made)
	}
	return result, nil
}

func (p *player) method(s step) reflect.Value {
	constructors := object{"create": cloche.Create, "connect": cloche.Connect, "pool.create": cloche.CreatePool}
	if function, ok := constructors[s.Call]; ok {
		return reflect.ValueOf(function)
	}
	group, name, _ := strings.Cut(strings.ReplaceAll(s.Call, "_", ""), ".")
	owner := reflect.ValueOf(object{
		"sandbox": p.sandbox, "files": p.sandbox.Files(), "process": p.process, "changes": cloche.Changes,
		"images": cloche.Images, "volumes": cloche.Volumes, "secrets": cloche.Secrets, "policies": cloche.Policies,
		"sandboxes": cloche.Sandboxes, "snapshots": cloche.Snapshots, "pool": p.pool, "approvals": cloche.Approvals,
	}[group])
	names := []string{name}
	if len(s.Options) > 0 || group == "images" {
		names = []string{name + "With", name}
	}
	for _, name := range names {
		for i := 0; i < owner.NumMethod(); i++ {
			if strings.EqualFold(owner.Type().Method(i).Name, name) {
				return owner.Method(i)
			}
		}
	}
	panic("there is no method for " + s.Call)
}

func (p *player) invoke(ctx context.Context, function reflect.Value, s step) (any, error) {
	values, given := []reflect.Value{reflect.ValueOf(ctx)}, append(s.Arguments, s.Options)
	for i := 1; i < function.Type().NumIn(); i++ {
		values = append(values, reflect.New(function.Type().In(i)).Elem())
		p.fromWire(values[i], given[i-1])
	}
	call := function.Call
	if function.Type().IsVariadic() {
		call = function.CallSlice
	}
	results := call(values)
	err, _ := results[len(results)-1].Interface().(error)
	if len(results) == 1 {
		return nil, err
	}
	return results[0].Interface(), err
}

func (p *player) fromWire(v reflect.Value, value any) {
	switch v.Interface().(type) {
	case []byte:
		v.SetBytes(unhex(value))
		return
	case time.Duration:
		v.SetInt(int64(seconds(value.(float64))))
		return
	case cloche.Hidden:
		v.Set(reflect.ValueOf(cloche.Hide(value.(string))))
		return
	}
	switch short, isShort := value.(string); {
	case v.Kind() == reflect.Pointer:
		v.Set(reflect.New(v.Type().Elem()))
		p.fromWire(v.Elem(), value)
	case v.Kind() == reflect.Slice:
		items := value.([]any)
		v.Set(reflect.MakeSlice(v.Type(), len(items), len(items)))
		for i, item := range items {
			p.fromWire(v.Index(i), item)
		}
	case v.Kind() == reflect.Struct && isShort:
		v.FieldByName("Short").SetString(short)
	case v.Kind() == reflect.Struct:
		for key, item := range value.(object) {
			name := strings.ReplaceAll(key, "_", "")
			p.fromWire(v.FieldByNameFunc(func(field string) bool { return strings.EqualFold(field, name) }), item)
		}
		if observer := v.FieldByName("OnProgress"); observer.IsValid() {
			observer.Set(reflect.ValueOf(func(report cloche.Progress) { p.progress = append(p.progress, report.Step) }))
		}
	default:
		text, _ := json.Marshal(value)
		check(json.Unmarshal(text, v.Addr().Interface()))
	}
}

func toWire(v reflect.Value) any {
	switch v.Kind() {
	case reflect.Invalid:
		return nil
	case reflect.Pointer, reflect.Interface:
		return toWire(v.Elem())
	case reflect.Slice:
		if raw, ok := v.Interface().([]byte); ok {
			return object{"$hex": hex.EncodeToString(raw)}
		}
		items := []any{}
		for i := 0; i < v.Len(); i++ {
			items = append(items, toWire(v.Index(i)))
		}
		return items
	case reflect.Map:
		fields := object{}
		for _, key := range v.MapKeys() {
			fields[key.String()] = toWire(v.MapIndex(key))
		}
		return fields
	case reflect.Struct:
		fields := object{}
		for i := 0; i < v.NumField(); i++ {
			name, _, isOptional := strings.Cut(v.Type().Field(i).Tag.Get("json"), ",")
			if !isOptional || !v.Field(i).IsZero() {
				fields[name] = toWire(v.Field(i))
			}
		}
		return fields
	}
	return v.Interface()
}

var errFound = errors.New("found")

// until is a writer that fails once it holds its text, if it has any.
type until struct {
	text  string
	bytes []byte
}

func (u *until) Write(more []byte) (int, error) {
	if u.bytes = append(u.bytes, more...); u.text != "" && bytes.Contains(u.bytes, []byte(u.text)) {
		return len(more), errFound
	}
	return len(more), nil
}

func unhex(value any) []byte {
	raw, err := hex.DecodeString(value.(object)["$hex"].(string))
	check(err)
	return raw
}

func seconds(count float64) time.Duration { return time.Duration(count * float64(time.Second)) }

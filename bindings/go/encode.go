package cloche

import (
	"encoding/json"
	"fmt"
	"reflect"
	"strings"
	"time"
	"unicode/utf8"
)

// encode gives a request's JSON, and the bytes that its spans point into. encoding/json alone would change a
// string that is not UTF-8, and take an empty list for none.
func encode(r invocation) ([]byte, []byte, error) {
	var e encoder
	fields := map[string]any{}
	if r.options != nil {
		fields = e.fields("", reflect.ValueOf(r.options))
	}
	for name, argument := range r.arguments {
		fields[name] = e.value(name, reflect.ValueOf(argument))
	}
	if e.err != nil {
		return nil, nil, e.err
	}
	text, err := json.Marshal(fields)
	if err != nil {
		return nil, nil, invalid("a number is not finite", "check the call's arguments")
	}
	return text, e.bytes, nil
}

type encoder struct {
	bytes []byte
	err   error
}

// place names the value in an error, which never quotes it.
func (e *encoder) value(place string, v reflect.Value) any {
	switch value := v.Interface().(type) {
	case time.Duration:
		return value.Seconds()
	case Hidden:
		if value.text == nil {
			e.err = invalid("`"+place+"` is not set", "give `cloche.Hide(text)`")
			return nil
		}
		return e.text(place, *value.text)
	case []byte:
		span := [2]int{len(e.bytes), len(value)}
		if len(e.bytes) == 0 {
			// It may be large. With no spare room, an append leaves the caller's array alone.
			e.bytes = value[:len(value):len(value)]
		} else {
			e.bytes = append(e.bytes, value...)
		}
		return span
	}
	switch v.Kind() {
	case reflect.String:
		return e.text(place, v.String())
	case reflect.Pointer:
		return e.value(place, v.Elem())
	case reflect.Slice:
		items := make([]any, v.Len())
		for i := range items {
			items[i] = e.value(fmt.Sprintf("%s[%d]", place, i), v.Index(i))
		}
		return items
	case reflect.Map:
		items := map[string]any{}
		for entry := v.MapRange(); entry.Next(); {
			items[e.text(place, entry.Key().String())] = e.value(place, entry.Value())
		}
		return items
	case reflect.Struct:
		return e.record(place, v)
	}
	return v.Interface()
}

func (e *encoder) record(place string, v reflect.Value) any {
	short := v.FieldByName("Short")
	if !short.IsValid() || short.IsZero() {
		return e.fields(place+".", v)
	}
	for i := 0; i < v.NumField(); i++ {
		if name := v.Type().Field(i).Name; name != "Short" && !v.Field(i).IsZero() {
			e.err = invalid("`"+place+"` has both `Short` and `"+name+"`", "give the short form alone, or fields")
		}
	}
	return e.text(place, short.String())
}

func (e *encoder) fields(prefix string, v reflect.Value) map[string]any {
	fields := map[string]any{}
	for i := 0; i < v.NumField(); i++ {
		name, isOptional := wireName(v.Type().Field(i))
		if name != "" && !(isOptional && v.Field(i).IsZero()) {
			fields[name] = e.value(prefix+name, v.Field(i))
		}
	}
	return fields
}

func (e *encoder) text(place, text string) string {
	if !utf8.ValidString(text) {
		e.err = invalid("`"+place+"` is not UTF-8", "pass other bytes through stdin or a file")
	}
	return text
}

// wireName is empty for a field that stays in Go.
func wireName(field reflect.StructField) (name string, isOptional bool) {
	name, _, isOptional = strings.Cut(field.Tag.Get("json"), ",")
	return strings.TrimPrefix(name, "-"), isOptional
}

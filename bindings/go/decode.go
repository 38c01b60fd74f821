package cloche

import (
	"bytes"
	"encoding/json"
	"fmt"
	"reflect"
	"strings"
	"unicode/utf8"
)

// decode fills in what result points to. It copies all that it keeps of the event.
func decode(e event, result any) (err error) {
	// Each step below panics where the library's reply is not of the generated type.
	defer func() {
		if recover() != nil {
			err = fault(fmt.Sprintf("a reply is no %T", result))
		}
	}()
	var value any
	reader := json.NewDecoder(bytes.NewReader(e.json))
	reader.UseNumber()
	if err := reader.Decode(&value); err != nil {
		return fault("a reply is not JSON")
	}
	e.fill(reflect.ValueOf(result).Elem(), value)
	return nil
}

func (e event) fill(v reflect.Value, value any) {
	if value == nil {
		return
	}
	switch v.Kind() {
	case reflect.Bool:
		v.SetBool(value.(bool))
	case reflect.Int:
		v.SetInt(must(value.(json.Number).Int64()))
	case reflect.Float64:
		v.SetFloat(must(value.(json.Number).Float64()))
	case reflect.String:
		if text, ok := value.(string); ok {
			v.SetString(text)
		} else {
			v.SetString(lossy(e.span(value)))
		}
	case reflect.Pointer:
		v.Set(reflect.New(v.Type().Elem()))
		e.fill(v.Elem(), value)
	case reflect.Slice:
		if v.Type().Elem().Kind() == reflect.Uint8 {
			v.SetBytes(append([]byte{}, e.span(value)...))
			return
		}
		items := value.([]any)
		v.Set(reflect.MakeSlice(v.Type(), len(items), len(items)))
		for i, item := range items {
			e.fill(v.Index(i), item)
		}
	case reflect.Map:
		v.Set(reflect.MakeMap(v.Type()))
		for key, item := range value.(map[string]any) {
			slot := reflect.New(v.Type().Elem()).Elem()
			e.fill(slot, item)
			v.SetMapIndex(reflect.ValueOf(key), slot)
		}
	case reflect.Struct:
		for i := 0; i < v.NumField(); i++ {
			if name, _ := wireName(v.Type().Field(i)); name != "" {
				e.fill(v.Field(i), value.(map[string]any)[name])
			}
		}
	default:
		panic(v.Kind())
	}
}

func (e event) span(value any) []byte {
	var span []int
	e.fill(reflect.ValueOf(&span).Elem(), value)
	return e.bytes[span[0]:][:span[1]]
}

// lossy replaces what is not UTF-8 as the other SDKs do: each broken sequence, where strings.ToValidUTF8 takes
// a run of them for one.
func lossy(raw []byte) string {
	if utf8.Valid(raw) {
		return string(raw)
	}
	var text strings.Builder
	for len(raw) > 0 {
		letter, size := utf8.DecodeRune(raw)
		for letter == utf8.RuneError && size < len(raw) && !utf8.FullRune(raw[:size+1]) {
			size++
		}
		text.WriteRune(letter)
		raw = raw[size:]
	}
	return text.String()
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

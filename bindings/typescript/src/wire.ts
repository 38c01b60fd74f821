// Converts between JavaScript's values and the wire's, by the generated shapes.
//
// Rust validates. Only what JSON would lose or distort is refused here, and no error quotes a value.

import { fileURLToPath } from "node:url";
import { isUint8Array } from "node:util/types";

import { ClocheError } from "./error.js";

export type Shape =
  | "scalar"
  | "nothing"
  | "bytes"
  | "text"
  | "path"
  | { readonly list: Shape }
  | { readonly map: Shape }
  | { readonly maybe: Shape }
  | { readonly fields: readonly Field[] };

type Field = readonly [name: string, wireName: string, shape: Shape];

export interface Signature {
  readonly name: string;
  readonly arguments: readonly Field[];
  readonly options: readonly Field[];
  readonly result: Shape;
  readonly hasProgress: boolean;
}

export interface Request {
  readonly json: string;
  readonly bytes: Uint8Array;
}

type Fields = Record<string, unknown>;

/** Longer text is decoded when it is first read: that takes a while, and the caller may want only bytes. */
const DECODED_AT_ONCE = 1 << 20;
const NO_BYTES = Buffer.alloc(0);

export function encode(signature: Signature, values: readonly unknown[], options: unknown): Request {
  const parts: Uint8Array[] = [];
  const given = options ?? {};
  if (!isFields(given)) throw invalid("options", "an object");
  const ours = signature.hasProgress ? ["signal", "onProgress"] : ["signal"];
  const request = encodeFields(signature.options, given, "", parts, ours);
  signature.arguments.forEach(([name, wireName, shape], index) => {
    if (wireName in request) throw unknownOption(wireName, "give it as an argument");
    request[wireName] = encodeValue(shape, values[index], name, parts);
  });
  const bytes = parts.length > 1 ? Buffer.concat(parts) : (parts[0] ?? NO_BYTES);
  return { json: JSON.stringify(request), bytes };
}

export function decode(shape: Shape, value: unknown, bytes: Buffer): unknown {
  if (shape === "nothing") return undefined;
  if (typeof shape === "string") {
    if (value == null || shape === "scalar" || shape === "path") return value ?? null;
    const [offset, length] = value as [number, number];
    const span = bytes.subarray(offset, offset + length);
    return shape === "text" ? span.toString() : span;
  }
  if ("list" in shape) return ((value ?? []) as unknown[]).map((item) => decode(shape.list, item, bytes));
  if ("map" in shape) {
    const entries = Object.entries(value ?? {});
    return Object.fromEntries(entries.map(([key, item]) => [key, decode(shape.map, item, bytes)]));
  }
  if (value == null) return null;
  return "maybe" in shape
    ? decode(shape.maybe, value, bytes)
    : decodeFields(shape.fields, value as Fields, bytes);
}

export function toBytes(value: unknown, place: string): Uint8Array {
  if (typeof value === "string") return Buffer.from(value);
  if (isUint8Array(value)) return value;
  throw invalid(place, "a string, a Buffer or a Uint8Array");
}

/** Rust's errors name options as the wire does. This spells those of one operation as its caller must. */
export function respell(text: string, signature: Signature): string {
  const everyField = (fields: readonly Field[]): Field[] =>
    fields.flatMap((field) => [field, ...everyField(fieldsOf(field[2]))]);
  const fields = everyField([...signature.arguments, ...signature.options]);
  const spell = (word: string): string => fields.find(([, wireName]) => wireName === word)?.[0] ?? word;
  return text.replace(/`[\w.[\]]+`/g, (place) => place.replace(/\w+/g, spell));
}

export function invalid(place: string, wanted: string): ClocheError {
  return new ClocheError("invalid_argument", `\`${place}\` is not valid`, `give ${wanted}`);
}

function encodeValue(shape: Shape, value: unknown, place: string, parts: Uint8Array[]): unknown {
  if (value == null) return value;
  if (shape === "bytes" || shape === "text") {
    const [offset, bytes] = [parts.reduce((sum, part) => sum + part.length, 0), toBytes(value, place)];
    parts.push(bytes);
    return [offset, bytes.length];
  }
  if (typeof value === "string" || typeof value === "boolean" || Number.isFinite(value)) return value;
  if (typeof value === "number") throw invalid(place, "a finite number, or leave it out");
  if (shape === "path") {
    if (value instanceof URL && value.protocol === "file:") return fileURLToPath(value);
    throw invalid(place, "a path, as a string or a `file:` URL");
  }
  if (typeof shape === "string") throw invalid(place, "a string, a number or a boolean, as its type says");
  if ("maybe" in shape) return encodeValue(shape.maybe, value, place, parts);
  if ("list" in shape) {
    if (!Array.isArray(value)) throw invalid(place, "an array");
    return value.map((item, index) => encodeValue(shape.list, item, `${place}[${String(index)}]`, parts));
  }
  if (!isFields(value)) throw invalid(place, "a plain object; `Object.fromEntries` makes one of a Map");
  if ("fields" in shape) return encodeFields(shape.fields, value, `${place}.`, parts);
  const map = Object.create(null) as Fields;
  for (const key in value) map[key] = encodeValue(shape.map, value[key], `${place}.${key}`, parts);
  return map;
}

function encodeFields(
  fields: readonly Field[],
  given: Fields,
  prefix: string,
  parts: Uint8Array[],
  ours: readonly string[] = [],
): Fields {
  const encoded = Object.create(null) as Fields;
  for (const key in given) {
    if (ours.includes(key) || fields.some(([name]) => name === key)) continue;
    // Rust would take its own spelling, whose value has not been converted.
    const meant = fields.find(([, wireName]) => wireName === key);
    if (meant) throw unknownOption(prefix + key, `the nearest is \`${meant[0]}\``);
    // For Rust to refuse, whatever its value.
    encoded[key] = null;
  }
  for (const [name, wireName, shape] of fields) {
    const value = given[name];
    if (value !== undefined) encoded[wireName] = encodeValue(shape, value, prefix + name, parts);
  }
  return encoded;
}

function decodeFields(fields: readonly Field[], value: Fields, bytes: Buffer): Fields {
  const decoded: Fields = {};
  for (const [name, wireName, shape] of fields) {
    const item = value[wireName];
    if (shape === "text" && item != null && (item as [number, number])[1] > DECODED_AT_ONCE) {
      let text: unknown;
      Object.defineProperty(decoded, name, {
        enumerable: true,
        get: () => (text ??= decode(shape, item, bytes)),
      });
    } else {
      decoded[name] = decode(shape, item, bytes);
    }
  }
  return decoded;
}

function fieldsOf(shape: Shape): readonly Field[] {
  if (typeof shape === "string") return [];
  if ("fields" in shape) return shape.fields;
  return fieldsOf("list" in shape ? shape.list : "map" in shape ? shape.map : shape.maybe);
}

/** A Map, a Set, a Date or a promise has no fields, and would pass for an empty object. */
function isFields(value: unknown): value is Fields {
  return Object.prototype.toString.call(value) === "[object Object]";
}

function unknownOption(place: string, hint: string): ClocheError {
  return new ClocheError("invalid_argument", `there is no option \`${place}\``, hint);
}

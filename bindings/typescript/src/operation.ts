// One operation of the FFI surface, with promises and an `AbortSignal`.

import { offAbort, onAbort } from "./abort.js";
import { ClocheError } from "./error.js";
import type { ErrorCode } from "./generated/types.js";
import { type Event, native, type NativeOperation } from "./native.js";
import { giveTurn, owesTurn, wait } from "./waiting.js";
import { decode, type Request, respell, type Signature } from "./wire.js";

/** The most of a write that is copied at once, and so the measure of what waits in Rust. */
const PIECE = 256 << 10;

/** A sandbox or a process. It ends when its owner is cancelled or garbage-collected. */
export interface Target {
  readonly id: string;
  readonly owner?: Operation;
  /** What later calls must not overtake. It never rejects. */
  subscribing?: Promise<unknown> | undefined;
}

interface Failure {
  code: ErrorCode;
  message: string;
  hint: string;
  console: string | null;
}

export class Operation {
  readonly #native: NativeOperation;
  readonly #signature: Signature;
  /** Holding it keeps the sandbox from the garbage collector. */
  readonly #target: Target | null;
  readonly #signal: AbortSignal | undefined;
  #wasAborted = false;
  /** Ends a wait in the background at once: the program might exit before Rust has rung. */
  #background: AbortController | undefined;

  /** The signal cancels it, until `detach`. */
  constructor(signature: Signature, target: Target | null, request: Request, signal?: AbortSignal) {
    signal?.throwIfAborted();
    this.#native = new (native().Operation)(signature.name, target?.id ?? "", request.json, request.bytes);
    this.#signature = signature;
    this.#target = target;
    this.#signal = signal;
    onAbort(signal, this.#abort);
  }

  /** The next event; an `error` is thrown. This signal only ends the wait. */
  async next(signal?: AbortSignal): Promise<Event> {
    if (owesTurn()) await giveTurn();
    for (;;) {
      signal?.throwIfAborted();
      const event = this.#native.take();
      if (event?.kind === "error") this.#fail(JSON.parse(event.json) as Failure);
      if (event) return event;
      await wait({ holder: this, ask: this.#native.whenReadable.bind(this.#native), signal });
    }
  }

  /** Resolves once there is an event. It does not keep the program running. */
  inBackground(): Promise<void> {
    const { signal } = (this.#background ??= new AbortController());
    const ask = this.#native.whenReadable.bind(this.#native);
    return wait({ holder: this, ask, signal, inBackground: true });
  }

  /** Waits for room. Gives `false` if nothing reads the input any more. */
  async write(bytes: Uint8Array, signal?: AbortSignal): Promise<boolean> {
    for (let offset = 0; offset < bytes.length;) {
      if (owesTurn()) await giveTurn();
      signal?.throwIfAborted();
      this.#throwIfAborted();
      const written = this.#native.write(bytes.subarray(offset, offset + PIECE));
      if (written === "closed") return false;
      if (written === "taken") offset += PIECE;
      else await wait({ holder: this, ask: this.#native.whenWritable.bind(this.#native), signal });
    }
    return true;
  }

  closeInput(): void {
    this.#native.closeInput();
  }

  result(done: Event): unknown {
    return decode(this.#signature.result, JSON.parse(done.json), done.bytes);
  }

  detach(): void {
    offAbort(this.#signal, this.#abort);
  }

  /** Stops the work, ends what it owns, and frees what has not been read. */
  cancel(): void {
    this.detach();
    this.#native.cancel();
    this.#background?.abort();
  }

  readonly #abort = (): void => {
    this.#wasAborted = true;
    this.cancel();
  };

  /** What fails because its process was aborted gives that reason too. */
  #throwIfAborted(): void {
    if (this.#wasAborted) this.#signal?.throwIfAborted();
    if (this.#target?.owner) this.#target.owner.#throwIfAborted();
  }

  #fail({ code, message, hint, console }: Failure): never {
    this.detach();
    this.#throwIfAborted();
    // Other messages may quote the caller's own names, such as a file's.
    const said = code === "invalid_argument" ? respell(message, this.#signature) : message;
    throw new ClocheError(code, said, respell(hint, this.#signature), console);
  }
}

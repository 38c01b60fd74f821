import { Writable } from "node:stream";

import { offAbort, onAbort } from "./abort.js";
import { signalOf, type Target } from "./call.js";
import { ClocheError } from "./error.js";
import { ProcessMethods } from "./generated/methods.js";
import * as signatures from "./generated/signatures.js";
import type { CallOptions, Channel, ExitStatus, Output, ProcessOutputOptions } from "./generated/types.js";
import { Operation } from "./operation.js";
import { encode, toBytes } from "./wire.js";

/** Some of a command's output. It may end in the middle of a line, or of a character. */
export interface Chunk {
  readonly channel: Channel;
  readonly data: Buffer;
}

/** A command that `spawn` started. `for await` gives its output; what is not read holds the command up. */
export class Process extends ProcessMethods implements AsyncIterable<Chunk>, AsyncDisposable {
  readonly #spawn: Operation;
  /** The sandbox's: those that it keeps from the garbage collector, which would kill them. */
  readonly #running: Set<Process>;
  #lastWrite: Promise<unknown> = Promise.resolve();
  #stdin: Writable | undefined;
  #isClosed = false;

  /** @internal */
  constructor(target: Target & { owner: Operation }, running: Set<Process>) {
    super(target);
    this.#spawn = target.owner;
    this.#running = running.add(this);
    Process.#noticeEnd(target.id, new WeakRef(this));
  }

  /** Its input, with `stdinPiped` or a terminal. The end of the stream is the end of the input. */
  get stdin(): Writable {
    if (this.#stdin) return this.#stdin;
    const destroyed = new AbortController();
    const options = { signal: destroyed.signal };
    return (this.#stdin = new Writable({
      write: (bytes: Buffer, _encoding, done) => void this.write(bytes, options).then(() => done(), done),
      destroy: (error, done) => {
        // A write may be waiting for room that never comes.
        destroyed.abort(error ?? undefined);
        void this.closeStdin();
        done(error);
      },
    }));
  }

  /** Writes to its input, after all earlier writes, and waits for room. If aborted, a part may be written. */
  async write(data: string | Uint8Array, options?: CallOptions): Promise<void> {
    const [bytes, signal] = [toBytes(data, "data"), onlySignal(options)];
    if (!(await this.#inTurn(() => this.#spawn.write(bytes, signal), signal))) {
      const hint = "spawn it with `stdinPiped: true`, and write before it ends or its input is closed";
      throw new ClocheError("closed", "the command takes no more input", hint);
    }
  }

  /** Ends its input, after all earlier writes. */
  async closeStdin(options?: CallOptions): Promise<void> {
    const signal = onlySignal(options);
    await this.#inTurn(() => {
      signal?.throwIfAborted();
      this.#spawn.closeInput();
    }, signal);
  }

  /** The output that has not been read. A `break` or this signal stops the reading, and not the command. */
  async *chunks(options?: CallOptions): AsyncGenerator<Chunk, void> {
    const signal = onlySignal(options);
    for (;;) {
      const event = await this.#spawn.next(signal).catch((error: unknown) => {
        if (!this.#isClosed) throw error;
      });
      if (event?.kind !== "stdout" && event?.kind !== "stderr") return this.#release();
      yield { channel: event.kind, data: event.bytes };
    }
  }

  override async wait(options?: CallOptions): Promise<ExitStatus> {
    const status = await super.wait(options);
    this.#release();
    return status;
  }

  override async output(options?: ProcessOutputOptions): Promise<Output> {
    const output = await super.output(options);
    this.#release();
    return output;
  }

  /** Kills the command if it still runs, and drops its unread output. A loop over that ends. */
  close(): Promise<void> {
    this.#isClosed = true;
    this.#spawn.cancel();
    this.#release();
    return Promise.resolve();
  }

  [Symbol.asyncIterator](): AsyncGenerator<Chunk, void> {
    return this.chunks();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  /** It holds neither the process nor its sandbox, so a forgotten sandbox still ends. */
  static #noticeEnd(id: string, weak: WeakRef<Process>): void {
    const waiting = new Operation(signatures.processWait, { id }, encode(signatures.processWait, [], {}));
    void waiting.inBackground().then(() => {
      const process = weak.deref();
      if (process) process.#release();
    });
  }

  #release(): void {
    this.#spawn.detach();
    this.#running.delete(this);
  }

  /** An abort does not wait for the turn to come. */
  async #inTurn<T>(work: () => T | Promise<T>, signal: AbortSignal | undefined): Promise<T> {
    signal?.throwIfAborted();
    const result = this.#lastWrite.then(work);
    const settled = (this.#lastWrite = result.catch(() => undefined));
    await new Promise<void>((resolve) => {
      const stop = (): void => {
        offAbort(signal, stop);
        resolve();
      };
      onAbort(signal, stop);
      void settled.then(stop);
    });
    signal?.throwIfAborted();
    return result;
  }
}

/** These options never reach Rust, which would refuse the others. */
function onlySignal(options: CallOptions | undefined): AbortSignal | undefined {
  const [unknown] = Object.keys(JSON.parse(encode(signatures.processWait, [], options).json) as object);
  if (unknown === undefined) return signalOf(options);
  throw new ClocheError("invalid_argument", `there is no option \`${unknown}\``, "the only one is `signal`");
}

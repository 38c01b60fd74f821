import type { Event } from "./native.js";
import type { Operation } from "./operation.js";

/** Values as they come. The end of a `for await` closes it, and so do `close` and `await using`. */
export class Stream<T> implements AsyncIterableIterator<T, undefined>, AsyncDisposable {
  readonly #operation: Promise<Operation>;
  readonly #convert: (event: Event) => T;
  #lastRead: Promise<unknown>;
  #isClosed = false;

  /** @internal */
  constructor(operation: Promise<Operation>, convert: (event: Event) => T) {
    this.#operation = operation;
    this.#convert = convert;
    // A failure to start is for the first read to report.
    this.#lastRead = operation.catch(() => undefined);
  }

  next(): Promise<IteratorResult<T, undefined>> {
    const read = this.#lastRead.then(() => this.#read());
    this.#lastRead = read.catch(() => undefined);
    return read;
  }

  async return(): Promise<IteratorResult<T, undefined>> {
    await this.close();
    return { done: true, value: undefined };
  }

  /** Stops it. A loop that waits for the next value ends. */
  async close(): Promise<void> {
    this.#isClosed = true;
    (await this.#operation.catch(() => undefined))?.cancel();
  }

  [Symbol.asyncIterator](): this {
    return this;
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  async #read(): Promise<IteratorResult<T, undefined>> {
    try {
      const event = await (await this.#operation).next();
      if (event.kind !== "done") return { done: false, value: this.#convert(event) };
    } catch (error) {
      if (!this.#isClosed) {
        await this.close();
        throw error;
      }
    }
    return this.return();
  }
}

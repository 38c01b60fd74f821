// How a call waits for Rust without holding up the event loop.

import { performance } from "node:perf_hooks";
import * as timers from "node:timers/promises";

import { offAbort, onAbort } from "./abort.js";
import { type Bell, native } from "./native.js";

/** How long, in milliseconds, work that never has to wait may keep timers and I/O from their turn. */
const SLICE = 4;

// Taken now, before a test framework fakes it.
const { setImmediate } = timers;

/** Through `holder`, what a pending call works on is out of the garbage collector's reach. */
const waiters = new Map<number, { holder: object; wake: () => void }>();
let bell: Bell | undefined;
let lastTicket = 0;
let keepingAlive = 0;
let lastTurn = 0;

export interface Wait {
  holder: object;
  /** Asks Rust to ring. */
  ask: (bell: Bell, ticket: number) => void;
  /** Ends the wait early. */
  signal?: AbortSignal | undefined;
  /** Lets the program exit meanwhile. */
  inBackground?: boolean;
}

export function wait({ holder, ask, signal, inBackground = false }: Wait): Promise<void> {
  const ours = (bell ??= new (native().Bell)(ring));
  const ticket = (lastTicket = (lastTicket + 1) >>> 0);
  ask(ours, ticket);
  return new Promise((resolve) => {
    const wake = (): void => {
      waiters.delete(ticket);
      offAbort(signal, wake);
      if (!inBackground && --keepingAlive === 0) ours.keepAlive(false);
      resolve();
    };
    waiters.set(ticket, { holder, wake });
    onAbort(signal, wake);
    if (!inBackground && keepingAlive++ === 0) ours.keepAlive(true);
  });
}

/** A `wait` is no turn: Node delivers up to 1,000 rings in a row. */
export function owesTurn(): boolean {
  return performance.now() - lastTurn > SLICE;
}

export async function giveTurn(): Promise<void> {
  await setImmediate();
  lastTurn = performance.now();
}

function ring(ticket: number): void {
  waiters.get(ticket)?.wake();
}

// All our calls share one listener on a signal: past ten, Node would warn of a leak.

const reactions = new WeakMap<AbortSignal, Set<() => void>>();

export function onAbort(signal: AbortSignal | undefined, react: () => void): void {
  if (!signal) return;
  const waiting = reactions.get(signal) ?? new Set();
  if (waiting.size === 0) signal.addEventListener("abort", dispatch);
  reactions.set(signal, waiting.add(react));
}

export function offAbort(signal: AbortSignal | undefined, react: () => void): void {
  const waiting = signal && reactions.get(signal);
  if (waiting?.delete(react) && waiting.size === 0) signal?.removeEventListener("abort", dispatch);
}

function dispatch(this: AbortSignal): void {
  for (const react of reactions.get(this) ?? []) react();
}

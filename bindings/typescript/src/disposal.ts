// Node 20 has this symbol from 20.5 on, and never in a `vm` context such as Jest's. Without it our methods
// would be named "undefined", and what TypeScript makes of `await using` would throw.
(Symbol as { asyncDispose?: symbol }).asyncDispose ??= Symbol.for("nodejs.asyncDispose");

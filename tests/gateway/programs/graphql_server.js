// A GraphQL server that writes down each field that it runs.
const fs = require("node:fs");
const { buildSchema } = require("graphql");
const { createHandler } = require("graphql-http/lib/use/http");

const schema = buildSchema("type Query { issue: String, keys: String } type Mutation { comment: String, drop: String }");
const ran = (field) => () => (fs.appendFileSync("ran", `${field} `), field);
const rootValue = Object.fromEntries(["issue", "keys", "comment", "drop"].map((field) => [field, ran(field)]));
const tls = { cert: fs.readFileSync("cert.pem"), key: fs.readFileSync("key.pem") };
require("node:https").createServer(tls, createHandler({ schema, rootValue })).listen(443, process.argv[1]);

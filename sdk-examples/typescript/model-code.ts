// Runs a model's code, which calls a local HTTPS server with a token that it cannot read.
//
//     TOKEN=made-up API_PORT=8443 API_CA=ca.pem npx tsx model-code.ts

import { Sandbox } from "cloche";

const { API_PORT = "8443", API_CA = "ca.pem" } = process.env;
const code = `
import os, urllib.request
print("the code sees", os.environ["TOKEN"])
headers = {"Authorization": "Bearer " + os.environ["TOKEN"]}
request = urllib.request.Request("https://api.test:${API_PORT}/whoami", headers=headers)
urllib.request.urlopen(request).read().decode().strip()
`;

await using sandbox = await Sandbox.create({
  secrets: [`TOKEN@api.test:${API_PORT}`],
  // Only a server on this machine needs these two.
  resolve: { "api.test": "127.0.0.1" },
  upstreamCa: [API_CA],
});
const result = await sandbox.runCode(code, { timeout: "30s" });
process.stdout.write(result.stdout);
console.log(
  result.error ? `it failed: ${result.error.message}` : `the API says ${result.value ?? "nothing"}`,
);

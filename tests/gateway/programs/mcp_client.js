// The official client, over the transport that its URL calls for.
const { Client } = require("@modelcontextprotocol/sdk/client/index.js");
const { SSEClientTransport } = require("@modelcontextprotocol/sdk/client/sse.js");
const { StreamableHTTPClientTransport } = require("@modelcontextprotocol/sdk/client/streamableHttp.js");

(async () => {
  const [client, url] = [new Client({ name: "test", version: "1" }), new URL(process.argv[1])];
  const transport = url.pathname === "/sse" ? new SSEClientTransport(url) : new StreamableHTTPClientTransport(url);
  await client.connect(transport);
  const said = (asking) => asking.then(() => "ok", (error) => (`${error}`.includes("cloche denied") ? "denied" : `${error}`));
  const { tools } = await client.listTools();
  console.log(tools.length > 3 ? "all" : tools.map((tool) => tool.name).join());
  console.log((await client.callTool({ name: "echo", arguments: { message: "hi" } })).content[0].text);
  console.log(await said(client.callTool({ name: "get-env" })), await said(client.listResources()), await said(client.ping()));
  await transport.terminateSession?.();
  await client.close();
})();

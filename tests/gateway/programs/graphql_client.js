// Prints the data of each request, or its status.
const { GraphQLClient } = require("graphql-request");

const [post, get] = ["POST", "GET"].map((method) => new GraphQLClient("https://api.test/graphql", { method }));
const requests = [
  () => post.request("query Named { title: issue }"),
  () => get.request("{ ...F } fragment F on Query { issue }"),
  () => post.request("mutation { comment }"),
  () => post.request("mutation { comment: drop }"),
  () => get.request("{ issue ... on Query { ...F } } fragment F on Query { keys }"),
  () => post.batchRequests([{ document: "{ issue }" }, { document: "mutation { drop }" }]),
];
(async () => {
  for (const request of requests) {
    console.log(await request().then(JSON.stringify, (error) => `${error.response?.status ?? error}`));
  }
})();

// A real OpenID provider on loopback. Tests set its clients and accounts through /control.
import { generateKeyPairSync } from "node:crypto";
import { createServer } from "node:http";
import { text } from "node:stream/consumers";
import { pathToFileURL } from "node:url";

const { default: Provider } = await import(pathToFileURL(process.argv[2]));
const state = { clients: [], accounts: {}, refresh: true, idTokenSeconds: 3600 };
const key = generateKeyPairSync("rsa", { modulusLength: 2048 }).privateKey.export({ format: "jwk" });
const page = (body) => `<!doctype html><html lang="en"><title>Sign in</title>${body}</html>`;
const FORM = page(`<form method="post"><label>User <input name="login" autofocus></label>
<label>Password <input name="password" type="password"></label><button type="submit">Sign in</button></form>`);
let provider, serve;

const build = (issuer) =>
  new Provider(issuer, {
    clients: state.clients,
    jwks: { keys: [key] },
    cookies: { keys: ["for-tests"] },
    pkce: { required: () => true },
    conformIdTokenClaims: false,
    claims: {
      openid: ["sub"],
      profile: ["preferred_username"],
      email: ["email", "email_verified"],
      groups: ["groups"],
    },
    findAccount: (_, id) =>
      state.accounts[id] && { accountId: id, claims: () => ({ ...state.accounts[id], sub: id }) },
    extraTokenClaims: (_, token) => state.accounts[token.accountId ?? token.clientId],
    issueRefreshToken: () => state.refresh,
    rotateRefreshToken: true,
    ttl: { IdToken: () => state.idTokenSeconds },
    renderError: (context, error) => (context.body = error),
    features: {
      devInteractions: { enabled: false }, // its pages load a font from the internet
      clientCredentials: { enabled: true },
      registration: { enabled: true },
      resourceIndicators: {
        enabled: true,
        useGrantedResource: () => true,
        getResourceServerInfo: (_, resource) => ({
          scope: "groups",
          audience: resource === "urn:fairgate" ? "fairgate" : resource,
          accessTokenFormat: "jwt",
        }),
      },
    },
  });

async function interact(request, response) {
  const { params } = await provider.interactionDetails(request, response);
  const accountId = new URLSearchParams(await text(request)).get("login");
  if (!state.accounts[accountId]) return response.setHeader("content-type", "text/html").end(FORM);
  const grant = new provider.Grant({ accountId, clientId: params.client_id });
  grant.addOIDCScope(params.scope);
  if (params.resource) grant.addResourceScope(params.resource, params.scope);
  const result = { login: { accountId }, consent: { grantId: await grant.save() } };
  await provider.interactionFinished(request, response, result);
}

const server = createServer(async (request, response) => {
  try {
    if (request.url.startsWith("/interaction/")) return await interact(request, response);
    if (request.url !== "/control") return await serve(request, response);
    const changes = JSON.parse(await text(request));
    Object.assign(state, changes);
    if (changes.clients) serve = (provider = build(provider.issuer)).callback();
    response.end();
  } catch (error) {
    response.writeHead(500).end(String(error));
  }
}).listen(0, "127.0.0.1", () => {
  provider = build(`http://127.0.0.1:${server.address().port}`);
  serve = provider.callback();
  console.log(`listening on ${provider.issuer}`);
});

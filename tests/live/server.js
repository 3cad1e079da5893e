// An independent OPC UA server on loopback. Arguments: a folder for its keys, its nodes as JSON, a password.
const opcua = require("node-opcua");
const net = require("node:net");
const path = require("node:path");

const [folder, nodes, password] = process.argv.slice(2);

function freePort() {
  return new Promise((resolve) => {
    const probe = net.createServer().listen(0, "127.0.0.1", () => {
      const { port } = probe.address();
      probe.close(() => resolve(port));
    });
  });
}

function certificates(name) {
  const rootFolder = path.join(folder, name);
  return new opcua.OPCUACertificateManager({ rootFolder, automaticallyAcceptUnknownCertificate: true });
}

async function main() {
  const port = await freePort();
  const { Basic256Sha256, Aes128_Sha256_RsaOaep, Aes256_Sha256_RsaPss, None } = opcua.SecurityPolicy;
  const server = new opcua.OPCUAServer({
    port,
    host: "127.0.0.1",
    hostname: "127.0.0.1",
    securityPolicies: [None, Basic256Sha256, Aes128_Sha256_RsaOaep, Aes256_Sha256_RsaPss],
    securityModes: [opcua.MessageSecurityMode.None, opcua.MessageSecurityMode.SignAndEncrypt],
    serverCertificateManager: certificates("server"),
    userCertificateManager: certificates("users"),
    userManager: { isValidUser: (user, given) => user === "apc" && given === password },
    // So few that the client must split its requests.
    serverCapabilities: { operationLimits: { maxNodesPerRead: 5, maxNodesPerWrite: 5 } },
  });
  await server.initialize();
  const space = server.engine.addressSpace;
  const namespace = space.registerNamespace("urn:idaes-estim:plant");
  for (const { name, value, unit, writable, kind } of JSON.parse(nodes)) {
    const accessLevel = writable ? "CurrentRead | CurrentWrite | StatusWrite | TimestampWrite" : "CurrentRead";
    const variable = namespace.addVariable({
      organizedBy: space.rootFolder.objects,
      nodeId: `s=${name}`,
      browseName: name,
      dataType: kind,
      accessLevel,
      userAccessLevel: accessLevel,
    });
    variable.setValueFromSource({ dataType: kind, value });
    if (unit) {
      namespace.addVariable({
        propertyOf: variable,
        browseName: { name: "EngineeringUnits", namespaceIndex: 0 },
        dataType: "EUInformation",
        value: { dataType: "ExtensionObject", value: opcua.makeEUInformation("C62", unit, unit) },
      });
    }
  }
  await server.start();
  console.log("ready", JSON.stringify([`opc.tcp://127.0.0.1:${port}`, server.certificateFile]));
  process.stdin.on("end", () => process.exit()).resume();
}

main();

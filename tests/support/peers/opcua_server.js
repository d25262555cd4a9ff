// A PLC on node-opcua, with the test plant's tags: `node opcua_server.js PORT DIRECTORY`.
// It accepts only signed and encrypted sessions with a password, and refuses timestamps as PLCs do.
const fs = require("fs");
const path = require("path");
const ua = require("node-opcua");

const [port, directory] = process.argv.slice(2);
const tags = {
  Level: ["Float", 10],
  Temperature: ["Double", 40],
  Ambient: ["Float", 20],
  Doubtful: ["Float", 20],
  Words: ["String", "text"],
  Pump: ["Float", 0, true],
  Precise: ["Double", 0, true],
  Heater: ["Int16", 0, true],
  PumpOut: ["Float", 5],
  HeaterOut: ["Int16", 11059],
  Counter: ["UInt16", 0],
  Granted: ["Boolean", false],
  Echo: ["UInt16", 0, true],
  Request: ["Boolean", false, true],
};
const values = Object.fromEntries(Object.entries(tags).map(([name, [, value]]) => [name, value]));

let wasRequested = true;
// It scans whenever its first tag is read, so that it suits any period.
function runScan() {
  values.Counter = (values.Counter + 1) & 0xffff;
  values.Granted = values.Request && ((values.Counter - values.Echo) & 0xffff) < 200 && (values.Granted || !wasRequested);
  wasRequested = values.Request;
  if (values.Granted) Object.assign(values, { PumpOut: values.Pump, HeaterOut: values.Heater });
}

function createCertificateManager(name) {
  return new ua.OPCUACertificateManager({
    rootFolder: path.join(directory, name),
    automaticallyAcceptUnknownCertificate: true,
  });
}

async function main() {
  const server = new ua.OPCUAServer({
    port: Number(port),
    host: "127.0.0.1",
    hostname: "127.0.0.1",
    allowAnonymous: false,
    securityModes: [ua.MessageSecurityMode.SignAndEncrypt],
    securityPolicies: [ua.SecurityPolicy.Basic256Sha256],
    serverCertificateManager: createCertificateManager("server"),
    userCertificateManager: createCertificateManager("users"),
    userManager: { isValidUser: (name, password) => name === "operator" && password === "test only" },
  });
  await server.initialize();
  const space = server.engine.addressSpace;
  for (const [name, [dataType, , writable]] of Object.entries(tags)) {
    const access = writable ? "CurrentRead | CurrentWrite" : "CurrentRead";
    const statusCode = name === "Doubtful" ? ua.StatusCodes.UncertainLastUsableValue : ua.StatusCodes.Good;
    const variable = space.getOwnNamespace().addVariable({
      organizedBy: space.rootFolder.objects,
      nodeId: `s=${name}`,
      browseName: name,
      dataType,
      accessLevel: access,
      userAccessLevel: access,
      minimumSamplingInterval: 1,
      value: {
        timestamped_get: () => {
          if (name === "Level") runScan();
          return new ua.DataValue({ value: { dataType, value: values[name] }, statusCode });
        },
        timestamped_set: (written, done) => {
          values[name] = written.value.value;
          done(null, ua.StatusCodes.Good);
        },
      },
    });
    const write = variable.writeAttribute.bind(variable);
    variable.writeAttribute = (context, item, done) =>
      item.value.sourceTimestamp || item.value.serverTimestamp
        ? done(null, ua.StatusCodes.BadWriteNotSupported)
        : write(context, item, done);
  }
  await server.start();
  fs.writeFileSync(path.join(directory, "server.der"), server.getCertificate());
  console.log("ready");
}

main();

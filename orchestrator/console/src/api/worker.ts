import { Hub } from "./hub";

const hub = new Hub();

self.addEventListener("connect", (event) => (event as MessageEvent).ports.map((port) => hub.attend(port)));

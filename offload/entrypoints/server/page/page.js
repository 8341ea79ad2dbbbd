// Starts the page. Each of these modules wires up its own part of the document.

import "./chat-list.js";
import "./composer.js";
import "./conversation.js";
import "./settings.js";
import "./tiers.js";
import "./unlock.js";
import { $, isTouch } from "./dom.js";
import { render } from "./render.js";
import { poll } from "./server.js";

render();
if (!isTouch()) $("#draft").focus();
poll();

// The sequence diagram, and the graph and table that are filtered by its selected agent.
const MIN_HORIZONTAL_LABEL_WIDTH = 70; // pixels

class TeamView {
  constructor(goToStep) {
    this.list = new VirtualList(getElement("messages"), {
      renderRow: (message) => this.renderRow(message),
      onSelect: (message) => this.showMessage(message),
      onEnter: (message) => goToStep(message.seq),
    });
    getElement("agent").addEventListener("change", () => this.applyFilter());
    addEventListener("resize", () => this.updateLabelRotation());
    for (const node of document.querySelectorAll(".node")) {
      const { agent } = node.dataset;
      const toggleAgent = () => {
        getElement("agent").value = getElement("agent").value === agent ? "" : agent;
        this.applyFilter();
      };
      node.addEventListener("click", toggleAgent);
      node.addEventListener("keydown", (event) => {
        if (event.key !== "Enter" && event.key !== " ") return;
        event.preventDefault();
        toggleAgent();
      });
      for (const name of ["pointerenter", "focus"]) node.addEventListener(name, () => this.highlightEdges(agent));
      for (const name of ["pointerleave", "blur"]) node.addEventListener(name, () => this.highlightEdges(getElement("agent").value));
    }
    this.applyFilter();
    const initialIndex = data.messages.findIndex((message) => message.delivery_status === "lost" || rowsBySeq.get(message.seq)?.loop);
    this.list.selectIndex(initialIndex, { center: true });
  }

  applyFilter() {
    const agent = getElement("agent").value;
    const messages = data.messages.filter((message) => hasParticipant(message, agent));
    const agents = [...new Set(messages.flatMap((message) => [message.sender, message.recipient]))].sort((a, b) => a - b);
    this.lanes = new Map(agents.map((agentIndex, lane) => [agentIndex, lane]));
    getElement("sequence").style.setProperty("--lanes", agents.length || 1);
    const names = agents.map((agentIndex) => Object.assign(createSpan("", data.agents[agentIndex]), { title: data.agents[agentIndex] }));
    getElement("lifelines").replaceChildren(createElement("div"));
    for (const name of names) getElement("lifelines").firstChild.append(name);
    getElement("message-count").textContent = formatCount(messages.length, data.messages.length, "message");
    for (const row of getElement("pairs").tBodies[0].rows) row.hidden = !hasParticipant(row.dataset, agent);
    for (const node of document.querySelectorAll(".node")) node.ariaPressed = node.dataset.agent === agent;
    this.highlightEdges(agent);
    this.updateLabelRotation();
    this.list.setItems(messages);
  }

  updateLabelRotation() {
    const laneWidth = getElement("lifelines").firstChild.clientWidth / this.lanes.size;
    getElement("lifelines").classList.toggle("dense", laneWidth < MIN_HORIZONTAL_LABEL_WIDTH);
  }

  highlightEdges(agent) {
    for (const edge of document.querySelectorAll(".edge")) {
      edge.classList.toggle("highlighted", agent !== "" && hasParticipant(edge.dataset, agent));
      edge.classList.toggle("dim", !hasParticipant(edge.dataset, agent));
    }
  }

  renderRow(message) {
    const [from, to] = [message.sender, message.recipient].map((agentIndex) => (this.lanes.get(agentIndex) + 0.5) / this.lanes.size);
    const arrow = createSpan(`arrow ${from === to ? "self" : from > to ? "reverse" : ""}`);
    Object.assign(arrow.style, { left: formatPercent(Math.min(from, to)), width: formatPercent(Math.abs(to - from)) });
    const node = createElement(
      "div",
      `message-row ${message.delivery_status ?? ""}`,
      createSpan("time", message.time_text),
      createSpan("lanes", arrow),
      createSpan("label", createSpan("name", formatRoute(message)), message.delivery_status && createSpan("tag", message.delivery_status), createSpan("preview", message.text)),
    );
    const loop = rowsBySeq.get(message.seq)?.loop;
    if (loop) node.dataset.loop = loop;
    return node;
  }

  showMessage(message) {
    if (!message) return getElement("message").replaceChildren();
    const summary = [`at ${message.time_text}`, message.transit && `arrived after ${message.transit}`, message.delivery_status];
    getElement("message").replaceChildren(
      createElement("strong", "", formatRoute(message)),
      createSpan("muted", ` · ${summary.filter(Boolean).join(" · ")} · `),
      message.seq ? createStepLink(message.seq) : createSpan("muted", "not in this timeline"),
      createElement("q", "", message.text),
    );
  }
}

const formatRoute = (message) => `${data.agents[message.sender]} → ${data.agents[message.recipient]}`;
const hasParticipant = ({ sender, recipient }, agent) => agent === "" || `${sender}` === agent || `${recipient}` === agent;


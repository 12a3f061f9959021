// A list that renders only the visible rows, so its cost is independent of the item count.
class VirtualList {
  static ROW_HEIGHT = 28; // pixels, as in the style sheets
  static OVERSCAN_ROWS = 4;

  // renderRow(item) returns a row element. onView(first, last) is called before the rows are rendered.
  constructor(container, { renderRow, onSelect, onEnter = () => {}, onView = () => {} }) {
    Object.assign(this, { container, renderRow, onSelect, onEnter, onView, items: [], selectedIndex: -1 });
    this.content = container.appendChild(createElement("div"));
    container.addEventListener("scroll", () => this.renderRows());
    container.addEventListener("keydown", (event) => this.handleKey(event));
    container.addEventListener("click", (event) => {
      const row = event.target.closest("[role=option]");
      if (row) this.selectIndex(row.ariaPosInSet - 1);
    });
    addEventListener("resize", () => this.renderRows());
  }

  // Replace the items, and keep the selection if `items` contains the selected item.
  setItems(items) {
    const previousIndex = items.indexOf(this.items[this.selectedIndex]);
    this.items = items;
    this.content.style.height = items.length ? `${items.length * VirtualList.ROW_HEIGHT}px` : "";
    this.selectIndex(Math.max(previousIndex, 0), { center: true });
  }

  selectIndex(index, { center = false } = {}) {
    const { container } = this;
    this.selectedIndex = clamp(index, 0, this.items.length - 1);
    const top = this.selectedIndex * VirtualList.ROW_HEIGHT;
    container.scrollTop = center
      ? top - Math.floor(container.clientHeight / 2 / VirtualList.ROW_HEIGHT) * VirtualList.ROW_HEIGHT
      : clamp(container.scrollTop, top + VirtualList.ROW_HEIGHT - container.clientHeight, top);
    this.renderRows();
    this.onSelect(this.items[this.selectedIndex]);
  }

  handleKey(event) {
    if (event.ctrlKey || event.metaKey || event.altKey || !this.items.length) return;
    const page = Math.floor(this.container.clientHeight / VirtualList.ROW_HEIGHT);
    const moves = { ArrowDown: 1, ArrowUp: -1, PageDown: page, PageUp: -page, End: Infinity, Home: -Infinity };
    if (event.key in moves) this.selectIndex(this.selectedIndex + moves[event.key]);
    else if (event.key === "Enter") this.onEnter(this.items[this.selectedIndex]);
    else return;
    event.preventDefault();
  }

  renderRows() {
    const { container, items } = this;
    const first = Math.max(Math.floor(container.scrollTop / VirtualList.ROW_HEIGHT), 0);
    const last = Math.min(Math.ceil((container.scrollTop + container.clientHeight) / VirtualList.ROW_HEIGHT), items.length);
    this.onView(first, last);
    const from = Math.max(first - VirtualList.OVERSCAN_ROWS, 0);
    const rows = items.slice(from, last + VirtualList.OVERSCAN_ROWS).map((item, offset) => {
      const row = this.renderRow(item);
      const index = from + offset;
      row.id = `${container.id}-${index}`;
      row.role = "option";
      row.ariaPosInSet = index + 1;
      row.ariaSetSize = items.length;
      row.ariaSelected = index === this.selectedIndex;
      row.style.top = `${index * VirtualList.ROW_HEIGHT}px`;
      return row;
    });
    this.content.replaceChildren(...rows);
    const active = getElement(`${container.id}-${this.selectedIndex}`);
    if (active) container.setAttribute("aria-activedescendant", active.id);
    else container.removeAttribute("aria-activedescendant");
  }
}


// Each view draws itself from the state, and changes only what differs. Whoever changes the state calls `render`.

const views = [];
let frame = null;

export function addView(draw) {
  views.push(draw);
}

export function render() {
  cancelAnimationFrame(frame);
  frame = null;
  for (const draw of views) draw();
}

export function renderSoon() {
  frame ??= requestAnimationFrame(render);
}

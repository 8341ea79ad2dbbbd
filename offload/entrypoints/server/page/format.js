// Numbers as the page shows them.

export const count = (number) => number.toLocaleString("en");
export const counted = (number, one, many = `${one}s`) => `${count(number)} ${number === 1 ? one : many}`;
export const speed = (perSecond) => `${Number(perSecond.toPrecision(3))} tokens/s`;
export const joined = (...parts) => parts.filter(Boolean).join(" · ");

export function size(nbytes) {
  const power = Math.min(3, Math.floor(Math.log2(Math.max(nbytes, 1)) / 10));
  const value = nbytes / 1024 ** power;
  return `${value.toFixed(power && value < 100 ? 1 : 0)} ${["B", "KiB", "MiB", "GiB"][power]}`;
}

export const sum = (numbers) => numbers.reduce((total, each) => total + each, 0);

/** Return each part's share, rounded so that they add up. Only nothing is 0%, and only everything is 100%. */
export function percents(parts) {
  const whole = sum(parts);
  const upTo = (index) => Math.round((100 * sum(parts.slice(0, index))) / whole);
  return parts.map((part, index) => {
    if (!part) return "0%";
    const rounded = upTo(index + 1) - upTo(index);
    if (rounded === 0) return "<1%";
    return rounded === 100 && part < whole ? ">99%" : `${rounded}%`;
  });
}

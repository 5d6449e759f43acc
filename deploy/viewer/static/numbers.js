// Numbers as people read them.

export function number(value) {
  if (value === null || value === undefined) return "–";
  const size = Math.abs(value);
  if (size >= 1e9 || (size > 0 && size < 1e-3)) return value.toExponential(2).replace(/\.?0+e/, "e");
  if (Number.isInteger(value) || size >= 1000) return Math.round(value).toLocaleString("en-US");
  return String(Number(value.toPrecision(size >= 1 ? 4 : 3)));
}

export function counted(count, noun) {
  return `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
}

export function duration(seconds) {
  if (seconds >= 7200) return `${(seconds / 3600).toFixed(1)} h`;
  return seconds >= 120 ? `${(seconds / 60).toFixed(1)} min` : `${number(seconds)} s`;
}

export function sum(values) {
  return values.reduce((total, value) => total + value, 0);
}

/**
 * An exponential moving average, in which each step multiplies the past by `weight`, so that sparse evaluations lag no
 * more than other metrics. It is divided by its weights' sum, so that the first values are not drawn towards zero.
 */
export function smoothed(steps, values, weight) {
  let average = 0;
  let mass = 0;
  return values.map((value, index) => {
    const decay = index === 0 ? 0 : weight ** (steps[index] - steps[index - 1]);
    average = decay * average + value;
    mass = decay * mass + 1;
    return average / mass;
  });
}

/** Return a function that places a value from 0 to 1 among `values`. The range always includes 0 and 1. */
export function rewardScale(values) {
  const given = values.filter((value) => value !== null && value !== undefined);
  const least = given.reduce((a, b) => Math.min(a, b), 0);
  const most = given.reduce((a, b) => Math.max(a, b), 1);
  return (value) => (value - least) / (most - least);
}

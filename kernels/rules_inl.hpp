// The arithmetic of the update rules, for every processor and for the GPU. It has no guard, since it is included once
// for each instruction set: inside a namespace, with PACELINE_RULE defined as the attributes of its functions.
//
// `p` is a place in the arrays, one vector wide, and has the operations. Each rule returns the new weights.

template <class P, class V>
PACELINE_RULE V apply(const SumStep& /*step*/, P /*p*/, V /*w*/, V g, float* /*first*/, float* /*second*/) {
  return g;
}

template <class P, class V>
PACELINE_RULE V apply(const AddStep& /*step*/, P p, V w, V g, float* /*first*/, float* /*second*/) {
  return p.add(w, g);
}

template <class P, class V>
PACELINE_RULE V apply(const SgdStep& step, P p, V w, V g, float* first, float* /*second*/) {
  g = p.mul_add(p.all(step.weight_decay), w, g);
  if (first != nullptr) {
    const V m = p.mul_add(p.all(step.momentum), p.load(first), g);
    p.store(m, first);
    g = step.nesterov ? p.mul_add(p.all(step.momentum), m, g) : m;
  }
  return p.mul_add(p.all(-step.rate), g, w);
}

template <class P, class V>
PACELINE_RULE V apply(const AdamStep& step, P p, V w, V g, float* first, float* second) {
  g = p.mul_add(p.all(step.weight_decay), w, g);
  V m = p.load(first);
  V v = p.load(second);
  m = p.mul_add(p.all(step.first_share), p.sub(g, m), m);
  v = p.mul_add(p.all(step.second_share), p.mul_sub(g, g, v), v);
  p.store(m, first);
  p.store(v, second);
  if (step.nesterov) m = p.mul_add(p.all(step.first_share), p.sub(g, m), m);
  const V spread = p.mul_add(p.root(v), p.all(step.root_correction), p.all(step.eps));
  return p.mul_add(p.all(-step.rate), p.div(m, spread), p.mul(p.all(step.shrink), w));
}

template <class P, class V>
PACELINE_RULE V apply(const AdaGradStep& step, P p, V w, V g, float* first, float* /*second*/) {
  g = p.mul_add(p.all(step.weight_decay), w, g);
  const V sum = p.mul_add(g, g, p.load(first));
  p.store(sum, first);
  return p.mul_add(p.all(-step.rate), p.div(g, p.add(p.root(sum), p.all(step.eps))), w);
}

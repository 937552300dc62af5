/* The functions that an exported policy calls. Each is one paragraph, and is copied only where it is needed. */

typedef union {
    float value;
    uint32_t bits;
} float_bits;

/* Tests for NaN and infinity by the bits, because -ffast-math would remove a test with isfinite. */
static int all_finite(const float *x, int count) {
    uint32_t carries = 0;
    for (int i = 0; i < count; i++) {
        float_bits number;
        number.value = x[i];
        carries |= (number.bits & 0x7F800000u) + 0x00800000u;
    }
    return carries >> 31 == 0;
}

static void copy(float *to, const float *from, int count) {
    for (int i = 0; i < count; i++) to[i] = from[i];
}

static inline float clip(float x, float low, float high) {
    x = x < low ? low : x;
    return x > high ? high : x;
}

/* max(x, 0) and the functions after it have no branch and no call, so that their loops can be vectorised. */
static inline float relu(float x) {
    return 0.5f * x + 0.5f * fabsf(x);
}

/* exp(-|x|) - 1, as 2^-n * exp(r) - 1 with a Taylor series for |r| <= ln(2) / 2. */
static inline float decay(float x) {
    float_bits size, power;
    size.value = x;
    size.bits &= 0x7FFFFFFFu;
    size.bits = (int32_t)size.bits < 0x41A00000 ? size.bits : 0x41A00000u; /* Past 20, the result is -1. */
    const int32_t n = (int32_t)(size.value * 1.44269504f + 0.5f);
    const float r = (float)n * 0.693147181f - size.value;
    const float tail = 1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720 + r * (1.0f / 5040)));
    power.bits = (uint32_t)(127 - n) << 23;
    return power.value * (r + r * r * (0.5f + r * (1.0f / 6 + r * tail))) + (power.value - 1.0f);
}

static inline float tanh_of(float x) {
    const float m = decay(2.0f * x);
    return copysignf(m / (2.0f + m), x) + 0.0f * x; /* The last term passes an overflow on as NaN. */
}

static inline float sigmoid(float x) {
    return 0.5f * tanh_of(0.5f * x) + 0.5f;
}

static inline float elu(float x, float alpha) {
    return relu(x) + alpha * decay(relu(-x));
}

static inline float softplus(float x) {
    return relu(x) + log1pf(1.0f + decay(x));
}

/* Returns whether the value is one of the categories. */
static int one_hot(float *features, float value, float start, int categories) {
    int found = 0;
    for (int i = 0; i < categories; i++) {
        const int is_it = value == start + (float)i;
        features[i] = (float)is_it;
        found |= is_it;
    }
    return found;
}

/* y = x * weight + bias, with the weight [inputs][outputs] padded by zeros to whole lanes of 8. Each output has a sum
   of its own, so vectorising reorders no addition. Four rows at a time spare loads and stores of y. */
static void dense(float *restrict y, int lanes, const float *x, int inputs, const float *restrict w, const float *bias) {
    const int n = 8 * lanes; /* At -O2, GCC vectorises only a loop that it knows to have no remainder. */
    for (int j = 0; j < n; j++) y[j] = bias[j];
    for (int i = 0; i < inputs; i += 4, w += 4 * n) {
        const float x0 = x[i], x1 = x[i + 1], x2 = x[i + 2], x3 = x[i + 3];
        for (int j = 0; j < n; j++) y[j] += (x0 * w[j] + x1 * w[n + j]) + (x2 * w[2 * n + j] + x3 * w[3 * n + j]);
    }
}

/* Copies one frame's channels into a patch [rows][columns][depth]. down, right and inward are the image's strides. */
static void read_patch(float *patch, int depth, const float *image, int rows, int columns, int channels,
                       int down, int right, int inward) {
    for (int i = 0; i < rows; i++)
        for (int j = 0; j < columns; j++)
            for (int k = 0; k < channels; k++)
                patch[(i * columns + j) * depth + k] = image[i * down + j * right + k * inward];
}

static void layer_norm(float *x, int width, const float *scale, const float *bias, float epsilon) {
    float mean = 0.0f, variance = 0.0f;
    for (int i = 0; i < width; i++) mean += x[i];
    mean /= (float)width;
    for (int i = 0; i < width; i++) variance += (x[i] - mean) * (x[i] - mean);
    const float deviation = sqrtf(variance / (float)width + epsilon);
    for (int i = 0; i < width; i++) x[i] = (x[i] - mean) / deviation * scale[i] + bias[i];
}

static void log_softmax(float *x, int width) {
    float largest = x[0], sum = 0.0f;
    for (int i = 1; i < width; i++) largest = x[i] > largest ? x[i] : largest;
    for (int i = 0; i < width; i++) sum += expf(x[i] - largest);
    for (int i = 0; i < width; i++) x[i] = x[i] - largest - logf(sum);
}

/* The gates are reset, update and new. */
static void gru(float *hidden, int n, const float *from_input, const float *from_hidden) {
    for (int i = 0; i < n; i++) {
        const float reset = sigmoid(from_input[i] + from_hidden[i]);
        const float update = sigmoid(from_input[n + i] + from_hidden[n + i]);
        const float candidate = tanh_of(from_input[2 * n + i] + reset * from_hidden[2 * n + i]);
        hidden[i] = (1.0f - update) * candidate + update * hidden[i];
    }
}

/* The gates are input, forget, candidate and output. The cell follows the hidden vector. */
static void lstm(float *hidden, int n, const float *gates) {
    for (int i = 0; i < n; i++) {
        const float cell = sigmoid(gates[n + i]) * hidden[n + i] + sigmoid(gates[i]) * tanh_of(gates[2 * n + i]);
        hidden[i] = sigmoid(gates[3 * n + i]) * tanh_of(cell);
        hidden[n + i] = cell;
    }
}

static float argmax(const float *x, int count) {
    int best = 0;
    for (int i = 1; i < count; i++) best = x[i] > x[best] ? i : best;
    return (float)best;
}

#include "train/saved_model.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include <nlohmann/json.hpp>

#include "base/errors.hpp"
#include "train/problem.hpp"
#include "train/runner.hpp"

namespace paceline::train {
namespace {

using Json = nlohmann::json;

constexpr std::size_t max_batch = 256;
constexpr std::size_t batch_values = std::size_t{1} << 18;

std::string number_or_list(const std::vector<double>& values) {
  return (values.size() == 1 ? Json(values.front()) : Json(values)).dump();
}

std::vector<double> by_channel(const Json& json, std::size_t channels) {
  auto values = json.is_array() ? json.get<std::vector<double>>() : std::vector(channels, json.get<double>());
  if (values.size() != channels) throw input_error("its normalisation does not fit its {} channels", channels);
  return values;
}

// The outputs of the dense layers, of which the last are the classes.
std::vector<std::size_t> widths_in(const models::ModelFile& file) {
  std::vector<std::size_t> widths;
  for (auto layer = file.tensors.find(file.tensors.contains("fc.bias") ? "fc.bias" : "fc1.bias");
       layer != file.tensors.end(); layer = file.tensors.find(fmt::format("fc{}.bias", widths.size() + 1))) {
    widths.push_back(layer->second.values.size());
  }
  if (widths.empty() || std::ranges::count(widths, 0U) > 0) throw input_error("it lacks its dense layers");
  return widths;
}

}  // namespace

std::map<std::string, std::string> metadata_of(const std::string& model, const data::Schema& schema) {
  const data::Layout& layout = schema.layout;
  const auto shape = layout.shape.value_or(data::Shape());
  auto mean = schema.normalisation.mean;
  for (std::size_t at = 0; at < layout.offsets.size(); ++at) mean[at] += layout.offsets[at];
  std::map<std::string, std::string> metadata{
      {"model", model},
      {"input_shape", fmt::format("[{}, {}, {}]", shape.channels, shape.height, shape.width)},
      {"input_scale", fmt::format("{}", schema.normalisation.scale)},
      {"input_mean", number_or_list(mean)},
      {"input_std", number_or_list(schema.normalisation.deviation)},
      {"classes", Json(schema.classes).dump()},
      {"layout", text_of(layout)}};
  std::vector<std::string> columns;
  std::ranges::transform(layout.columns, std::back_inserter(columns), &data::Column::name);
  if (std::ranges::any_of(columns, std::not_fn(&std::string::empty))) metadata["columns"] = Json(columns).dump();
  if (!layout.label.empty()) metadata["label"] = layout.label;
  if (layout.first_index) metadata["first_index"] = std::to_string(*layout.first_index);
  return metadata;
}

SavedModel::SavedModel(const std::filesystem::path& path) : file_(models::read_safetensors(path)) {
  blaming(path.string(), [this] {
    try {
      read_metadata();
    } catch (const Json::exception&) {
      throw input_error("its metadata is damaged");
    }
    for (const auto& wanted : {models::parameters_of(architecture_), models::statistics_of(architecture_)}) {
      for (const auto& parameter : wanted) {
        const auto found = file_.tensors.find(parameter.name);
        if (found != file_.tensors.end() && found->second.shape == parameter.shape) continue;
        throw input_error("its tensor {} is missing, or does not fit the model", parameter.name);
      }
    }
  });
}

void SavedModel::read_metadata() {
  if (is_workload(file_.metadata["model"])) {
    throw input_error("it is the result of {}, and this command is for networks", file_.metadata["model"]);
  }
  const auto value = [this](const char* key, const char* if_absent = "") {
    return Json::parse(file_.metadata.try_emplace(key, if_absent).first->second);
  };
  const auto [channels, height, width] = value("input_shape").get<std::array<std::size_t, 3>>();
  const data::Shape shape{height, width, channels};
  if (std::max({channels, height, width}) > data::max_sample_values || shape.count() - 1 >= data::max_sample_values) {
    throw input_error("its input_shape is past the limits");
  }
  schema_.normalisation = {value("input_scale", "255"), by_channel(value("input_mean"), channels),
                           by_channel(value("input_std"), channels)};
  schema_.classes = value("classes", "[]");
  data::Layout& layout = schema_.layout;
  if (file_.metadata.contains("layout")) {
    layout = data::layout_of(file_.metadata["layout"]);
  } else {
    layout = {.shape = shape, .label = file_.metadata["label"], .is_version_1 = true};
    if (file_.metadata.contains("first_index")) layout.first_index = value("first_index").get<std::size_t>();
    for (const auto& name : value("columns", "[]").get<std::vector<std::string>>()) {
      const auto place = layout.columns.size();
      const data::Normalisation& by = schema_.normalisation;
      layout.columns.push_back({.name = name, .place = place, .fill = by.mean[place % channels] * by.scale});
    }
  }
  if (layout.shape != shape ||
      (!layout.columns.empty() && layout.width == 0 && layout.columns.size() != shape.count())) {
    throw input_error("its columns or layout do not fit its input_shape");
  }
  for (std::size_t at = 0; at < layout.offsets.size(); ++at) schema_.normalisation.mean[at] -= layout.offsets[at];

  auto widths = widths_in(file_);
  const auto classes = widths.back();
  widths.pop_back();
  if (schema_.classes.empty()) {
    while (schema_.classes.size() < classes) schema_.classes.push_back(std::to_string(schema_.classes.size()));
  }
  if (schema_.classes.size() != classes) {
    throw input_error("it names {} classes, but has {}", schema_.classes.size(), classes);
  }
  const auto& model = file_.metadata["model"];
  if (std::ranges::count(models::model_names(), model) == 0) {
    throw input_error("this Paceline has no model '{:.40}'; upgrade it", model);
  }
  architecture_ = models::reference_network(model, {channels, height, width}, classes, widths);
}

void SavedModel::predict(models::Backend& backend, const data::Samples& samples,
                         const std::function<void(std::size_t, Prediction)>& use) const {
  Device& device = backend.device();
  std::vector<Array<float>> memory;
  const auto load = [&](const models::Parameter& tensor, std::span<float> to) {
    const auto pinned = memory.emplace_back(device.allocate<float>(to.size(), Device::Side::host)).span();
    std::ranges::copy(file_.tensors.at(tensor.name).values, pinned.begin());
    copy(backend.stream(), to, pinned);
  };
  std::vector<models::Binding> bindings;
  for (const auto& parameter : models::parameters_of(architecture_)) {
    const auto weights = memory.emplace_back(device.allocate<float>(parameter.count())).span();
    load(parameter, weights);
    bindings.push_back({weights.data(), memory.emplace_back(device.allocate<float>(weights.size())).data()});
  }
  const auto batch = std::clamp<std::size_t>(batch_values / samples.values.shape.count(), 1, max_batch);
  Runner runner(architecture_, schema_.normalisation, backend, batch, bindings);
  auto rest = runner.network.statistics();
  for (const auto& statistic : models::statistics_of(architecture_)) {
    load(statistic, rest.first(statistic.count()));
    rest = rest.subspan(statistic.count());
  }

  const auto classes = schema_.classes.size();
  const auto logits = device.allocate<float>(batch * classes, Device::Side::host);
  data::Draw draw;
  for (std::size_t first = 0; first < samples.size(); first += batch) {
    draw.samples.resize(std::min(batch, samples.size() - first));
    std::iota(draw.samples.begin(), draw.samples.end(), static_cast<std::uint32_t>(first));
    runner.look_at(samples, draw, {.evaluates = true});
    copy(backend.stream(), logits.span(), runner.network.logits());
    runner.network.wait();
    for (std::size_t at = 0; at < draw.samples.size(); ++at) {
      const auto own = logits.span().subspan(at * classes, classes);
      const auto best = std::ranges::max_element(own);
      float sum = 0;
      for (const float logit : own) sum += std::exp(logit - *best);
      if (!std::isfinite(sum)) {
        throw input_error(
            "the model makes NaN or infinity of sample {} (from 0); see whether its values are far "
            "beyond those of the training data",
            samples.rows[first + at]);
      }
      use(first + at,
          {static_cast<std::uint32_t>(best - own.begin()), 1 / sum, runner.network.sample_scores()[at].loss});
    }
  }
}

}  // namespace paceline::train

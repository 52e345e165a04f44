// The commands that use a saved model: eval and predict.

#include <iostream>

#include <nlohmann/json.hpp>

#include "app/commands.hpp"
#include "app/console.hpp"
#include "base/errors.hpp"
#include "base/resources.hpp"
#include "data/readers/text.hpp"
#include "models/device_choice.hpp"
#include "models/score.hpp"
#include "train/job/job_file.hpp"
#include "train/problem.hpp"
#include "train/run_folder.hpp"
#include "train/saved_model.hpp"

namespace paceline::app {
namespace {

void print_result(const std::function<void(std::ostream&)>& write) {
  write(std::cout);
  if (!std::cout.flush()) throw running_error("cannot write the result: {}", errno_text());
}

namespace fs = std::filesystem;

constexpr unsigned max_threads = 8;

// Standard output is for the result.
void log(Severity severity, std::string_view text) {
  print_problem(severity == Severity::warning ? "warning" : "note", text);
}

fs::path model_file(const std::string& model) {
  if (!fs::is_directory(model)) return model;
  auto file = train::RunFolder(model).model_file();
  if (!fs::exists(file)) {
    throw input_error("{} has no model.safetensors, which a run writes when it has finished", model);
  }
  return file;
}

models::DeviceChoice device_for(const ModelArguments& arguments) {
  const auto threads = std::min(usable_cores(), max_threads);
  return train::blaming("--device",
                        [&] { return models::choose_device({arguments.device, static_cast<int>(threads)}); });
}

data::Samples test_set_of_the_run(const fs::path& model, const data::Schema& schema) {
  const train::RunFolder folder(model.parent_path());
  if (!fs::exists(folder.job_file())) {
    throw input_error("{} lies in no run's folder, so give the DATA to score it on", model.string());
  }
  const auto settings = train::data_settings(train::load_job(folder.job_file()));
  const auto record = folder.read_record().value_or(data::Record{schema});
  if (record.schema.classes != schema.classes || record.schema.layout != schema.layout) {
    throw input_error("{} is not of the run that it lies in, so give the DATA to score it on", model.string());
  }
  return train::blaming("the run's data has changed, so give the DATA to score the model on",
                        [&] { return data::load_dataset(settings, record, log).test; });
}

double accuracy_of(const models::Score& score) {
  return static_cast<double>(score.correct) / static_cast<double>(score.samples);
}

// A spreadsheet would run a cell that starts like a formula.
std::string as_cell(std::string_view text) {
  const bool is_formula = text.find_first_of("=+-@\t\r") == 0 && !data::number_in(text);
  if (!is_formula && text.find_first_of(",;\"\t\r\n") == std::string_view::npos) return std::string(text);
  std::string cell = is_formula ? "\"'" : "\"";
  for (const char letter : text) cell.append(letter == '"' ? 2 : 1, letter);
  return cell + '"';
}

}  // namespace

int eval_command(const ModelArguments& arguments) {
  const auto file = model_file(arguments.model);
  const train::SavedModel model(file);
  data::Schema schema = model.schema();
  if (!arguments.label.empty() && !arguments.data.empty()) {
    schema.layout.label = arguments.label;
    schema.layout.width = 0;  // The file is not laid out as the training data was.
  }
  const auto samples = arguments.data.empty() ? test_set_of_the_run(file, schema)
                                              : data::load_examples(arguments.data, schema, true, log).samples;
  models::Score all;
  std::vector<models::Score> classes(schema.classes.size());
  model.predict(*device_for(arguments).backend, samples, [&](std::size_t sample, train::Prediction prediction) {
    const models::Score one{prediction.loss, prediction.label == samples.labels[sample] ? 1U : 0U, 1};
    all += one;
    classes[samples.labels[sample]] += one;
  });

  const double loss = all.loss / static_cast<double>(all.samples);
  nlohmann::ordered_json json{{"accuracy", accuracy_of(all)}, {"loss", loss}, {"samples", all.samples}};
  auto text = fmt::format("accuracy {:.2f}% ({} of {}), loss {:.4f}\n\naccuracy  samples  class\n",
                          100 * accuracy_of(all), all.correct, all.samples, loss);
  for (std::size_t label = 0; label < classes.size(); ++label) {
    const models::Score& score = classes[label];
    if (score.samples == 0) continue;
    json["classes"].push_back(
        {{"class", schema.classes[label]}, {"accuracy", accuracy_of(score)}, {"samples", score.samples}});
    text +=
        fmt::format("{:7.2f}% {:8}  {}\n", 100 * accuracy_of(score), score.samples, printable(schema.classes[label]));
  }
  print_result([&](std::ostream& out) { out << (arguments.json ? json.dump() + "\n" : text); });
  return status_done;
}

int predict_command(const ModelArguments& arguments) {
  constexpr std::string_view header = "sample,prediction,probability";
  if (!arguments.out.empty()) require_replaceable(arguments.out, header);
  const train::SavedModel model(model_file(arguments.model));
  const auto examples = data::load_examples(arguments.data, model.schema(), false, log);
  const auto device_choice = device_for(arguments);
  const auto write = [&](std::ostream& out) {
    out << header << '\n';
    model.predict(*device_choice.backend, examples.samples, [&](std::size_t sample, train::Prediction prediction) {
      out << fmt::format("{},{},{:.6f}\n",
                         examples.files.empty() ? std::to_string(sample) : as_cell(examples.files[sample]),
                         as_cell(model.schema().classes[prediction.label]), prediction.probability);
    });
  };
  if (arguments.out.empty()) {
    print_result(write);
  } else {
    replace_file(arguments.out, write);
  }
  return status_done;
}

}  // namespace paceline::app

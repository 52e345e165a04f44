#include "base/errors.hpp"
#include "data/readers/formats.hpp"
#include "data/readers/table_samples.hpp"

namespace paceline::data {
namespace {

void read_file(const Entry& file, const Wishes& wishes, const LogSink& log, Collector& to) {
  TableSamples rows(file, wishes, Target::classes, log);
  const Table& table = rows.table();
  to.begin(table.name(), {.channels = rows.values().size()});
  const bool is_plain = rows.values().size() == wishes.layout.columns.size();
  if ((table.has_names() && !wishes.layout.is_version_1) || !is_plain) to.rule_out_images();

  std::size_t first_line = 0;
  std::string first_text;
  std::uint32_t first_label = 0;
  std::size_t with_first_label = 0;
  std::size_t count = 0;
  for (; rows.next(); ++count) {
    to.add(rows.values());
    if (!wishes.needs_labels) continue;
    const auto text = rows.label();
    const auto label = to.add_label(text);
    if (count == 0) std::tie(first_line, first_text, first_label) = std::tuple(rows.line(), text, label);
    with_first_label += label == first_label ? 1 : 0;
  }
  if (table.header().empty() && with_first_label == 1 && count > 1 && !number_in(first_text)) {
    log(Severity::warning,
        fmt::format("{}: only row {} has the label {}; if it is a header, give that name as data.label", table.name(),
                    first_line, cited(first_text)));
  }
}

}  // namespace

void read_csv(const Source& source, Collector& to) {
  const LogSink log = [&to](Severity severity, std::string_view text) { to.note(severity, std::string(text)); };
  Wishes wishes = to.wishes();
  // Spark writes parts with no rows, whose lists have no length.
  auto files = source.files;
  const KnownNames names = known_names(wishes, Target::classes);
  std::erase_if(files, [&](const Entry& file) { return is_columnar(file) && Table(file, names).first_rows().empty(); });
  if (files.empty()) throw input_error("{} is empty", source.files.front().name());
  if (wishes.is_users()) to.layout() = wishes.layout = infer_layout(files, wishes, Target::classes, log);
  for (const Entry& file : files) read_file(file, wishes, log, to);
}

}  // namespace paceline::data

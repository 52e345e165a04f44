#include "data/readers/columnar.hpp"

#include <fstream>

#include "data/readers/text.hpp"

namespace paceline::data {

Columnar columnar_kind(const Entry& file) {
  std::error_code shows_when_read;
  if (!std::filesystem::is_regular_file(file.path, shows_when_read)) return Columnar::none;
  std::string start(6, '\0');
  std::ifstream(file.path, std::ios::binary).read(start.data(), std::ssize(start));
  // A CSV file's first column may be called PAR1 too.
  const bool is_binary = std::isprint(static_cast<unsigned char>(start[4])) == 0 && std::isspace(start[4] & 0x7F) == 0;
  if (start.starts_with("PAR1") && is_binary) return Columnar::parquet;
  if (start.starts_with("\xFF\xFF\xFF\xFF")) return Columnar::arrow_stream;
  const auto extension = lower(file.path.extension().string());
  if (extension == ".parquet" || extension == ".pq") return Columnar::parquet;
  if (extension == ".csv" || extension == ".tsv") return Columnar::none;
  const bool is_arrow = start == "ARROW1" || extension == ".arrow" || extension == ".feather" || extension == ".arrows";
  return is_arrow ? Columnar::arrow_file : Columnar::none;
}

}  // namespace paceline::data

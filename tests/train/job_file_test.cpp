#include "train/job/job_file.hpp"

#include "tests/support/expect_error.hpp"
#include "tests/support/scratch.hpp"
#include "train/job/settings.hpp"

namespace paceline::test {
namespace {

using namespace std::string_literals;
using train::Job;
using train::job_text;

Job load(const std::string& text, const std::vector<std::string>& overrides = {}) {
  Scratch scratch;
  return train::load_job(scratch.write("my.toml", text), overrides);
}

std::string error_in(const std::string& text, const std::vector<std::string>& overrides = {}) {
  return error_of([&] { return load(text, overrides); });
}

const std::string clean = "[cluster]\nworkers = 4\n[consistency]\nmode = \"ssp\"\n";

TEST(JobFile, TheStoredSampleOfVersionOneLoadsWhole) {
  const auto sample = read_file(in_source("tests/samples/job-v1.toml"));
  const auto written = job_text(load(sample));
  std::istringstream lines(sample);
  for (std::string line; std::getline(lines, line);) EXPECT_THAT(written, HasSubstr(line + "\n"));
}

TEST(JobFile, WhatIsWrittenLoadsAsTheSameJob) {
  const Job job =
      load(clean, {R"(data.path=/a "b" \c é)", "optimizer.lr=1e25", "optimizer.gamma=1e17", "consistency.push_scale=.1",
                   "train.seed=9223372036854775807", "optimizer.betas=[0.5, 0]", "consistency.look_ahead=0"});
  EXPECT_EQ(load(job_text(job)).data.path, R"(/a "b" \c é)");
  EXPECT_EQ(job_text(load(job_text(job))), job_text(job));
}

TEST(JobFile, MayBeSavedAsPeopleDo) {
  std::string utf16 = "\xFF\xFE";
  for (const char letter : clean) utf16 += {letter, '\0'};
  for (const auto& text :
       {"\xEF\xBB\xBF" + clean, utf16, "[cluster]\r\nworkers=4.0\r\n\r\n[consistency]\r\nmode='ssp'"s,
        "[cluster]\rworkers = 4\r[consistency]\rmode = \"ssp\"\r"s,
        "[Cluster]\nWORKERS = 4\n[consistency]\nMode = \"SSP\"\n"s,
        "cluster.workers = 4\nconsistency = { mode = \"ssp\" }\n[train]\n"s}) {
    EXPECT_EQ(job_text(load(text)), job_text(load(clean))) << text;
  }
}

TEST(JobFile, ListsColumnsAndPathsSurviveBeingWritten) {
  const Job job = load(job_text(load(clean, {"model.hidden=[]", "data.ignore=['Day, or night', 3]", "data.label=2",
                                             "data.shape=7", "data.sharding=Parts.csv"})));
  EXPECT_THAT(job.model.hidden, testing::IsEmpty());
  EXPECT_THAT(job.data.ignore, testing::ElementsAre("day, or night", "3"));
  EXPECT_EQ(job.data.label, "2");
  EXPECT_THAT(job.data.shape, testing::ElementsAre(7));
  EXPECT_EQ(job.data.sharding, std::filesystem::absolute("Parts.csv"));
  EXPECT_EQ(load("[data]\nlabel = 2").data.label, "2");
  EXPECT_THAT(error_in(clean, {"data.sharding=stratifed"}), HasSubstr("did you mean stratified?"));
}

TEST(JobFile, ItsDataMayLieBesideItButAnOverrideStartsHere) {
  Scratch scratch;
  const auto data = scratch.write("beside.csv", "");
  const auto file = scratch.write("my.toml", "[data]\npath = 'beside.csv'\ntest = 'absent.csv'");
  EXPECT_EQ(train::load_job(file).data.path, data);
  EXPECT_EQ(train::load_job(file).data.test, std::filesystem::absolute("absent.csv"));
  const std::vector overrides{"data.path=beside.csv"s};
  EXPECT_EQ(train::load_job(file, overrides).data.path, std::filesystem::absolute("beside.csv"));
}

TEST(JobFile, OverridesNeedNoQuotesAndTheLastWins) {
  const Job job =
      load(clean, {"consistency.mode=asp", "model.name=\"cnn\"", "data.path=/1", "train.epochs = 0.5",
                   "cluster.workers=3", "cluster.workers=5", "optimizer.nesterov=False", "cluster.address=10.1"});
  EXPECT_EQ(job.consistency.mode, "asp");
  EXPECT_EQ(job.model.name, "cnn");
  EXPECT_EQ(job.train.epochs, 0.5);
  EXPECT_EQ(job.cluster.workers, 5);
  EXPECT_EQ(job.cluster.address, "10.1");
}

TEST(JobFile, OptimizersHavePyTorchsDefaults) {
  const auto adamw = std::get<AdamW>(rule_of(load(clean, {"optimizer.name=adamw", "optimizer.momentum=0.9"})));
  EXPECT_EQ(adamw.lr, 1e-3F);
  EXPECT_EQ(adamw.weight_decay, 1e-2F);
  EXPECT_EQ(std::get<AdaGrad>(rule_of(load(clean, {"optimizer.name=adagrad"}))).eps, 1e-10F);
  EXPECT_EQ(train::samples_in(0.07, 60000), 4200U);
}

TEST(JobFile, AnUnnamedOptimizerIsAdamWUnlessTheJobTunesIt) {
  EXPECT_EQ(load(clean, {"optimizer.schedule=cosine"}).optimizer.name, "adamw");
  for (const char* setting :
       {"optimizer.lr=0.001", "optimizer.momentum=0.9", "optimizer.weight_decay=0", "model.name=mf"})
    EXPECT_EQ(load(clean, {setting}).optimizer.name, "sgd") << setting;
}

TEST(JobFile, AMistakeIsNamedWithItsLine) {
  const std::vector<std::pair<std::string, std::string>> mistakes{
      {"[cluster]\n\nwokers = 2", "my.toml:3: there is no setting cluster.wokers; did you mean cluster.workers?"},
      {"[train]\nbatch_size = 2", "did you mean train.batch?"},
      {"[train]\nlr = 2", "did you mean optimizer.lr?"},
      {"[optimiser]\nname = 'sgd'", "did you mean optimizer.name?"},
      {"[optimizer]\nlearning_rate = 1", "[optimizer] has name, lr,"},
      {"[clutser]", "my.toml:1: there is no section [clutser]; did you mean cluster?"},
      {"[consistency]\nmode = 'sps'", "my.toml:2: consistency.mode must be one of bsp, ssp, asp"},
      {"[cluster]\ntransport = 'rmda'", "did you mean rdma?"},
      {"[cluster]\nworkers = 'two'", "must be a whole number from 1 to 256, not \"two\""},
      {"[cluster]\nworkers = 2.5", "not 2.5"},
      {"[cluster]\nworkers = true", "not true"},
      {"[cluster]\nworkers = 1e300", "not 1e+300"},
      {"[train]\nepochs = 0", "must be a number above 0"},
      {"[optimizer]\nlr = nan", "not nan"},
      {"[optimizer]\nbetas = [0.9, 1]", "two numbers from 0 to"},
      {"[optimizer]\nnesterov = true", "needs an optimizer.momentum"},
      {"[data]\npath = 3", "must be a string"},
      {"[model]\nname = mlp", "my.toml:2: "},
      {"[train]\nseed = 1\nSeed = 2", "set twice"},
      {"version = 2", "version 1, not 2"},
      {"", "holds no settings"},
      {"a = " + std::string(5000, '['), "my.toml:1: "},
      {"\n" + std::string(9000, 'a'), "my.toml:2: the line is longer"},
      {std::string(2 << 20, '\n'), "limit of 1 MiB"}};
  for (const auto& [text, words] : mistakes) {
    EXPECT_THAT(error_in(text), AllOf(HasSubstr(words), testing::Not(HasSubstr("\n"))));
  }
  EXPECT_THAT(error_in(clean, {"train.epoch=2"}),
              HasSubstr("--set train.epoch=2: there is no setting train.epoch; did"));
  EXPECT_THAT(error_in(clean, {"train.epochs"}), HasSubstr("write KEY=VALUE"));
  EXPECT_THAT(error_in(clean, {"train.epochs=0,5"}), HasSubstr("not \"0,5\""));
}

TEST(JobFile, RdmaSettingsThatAreLeftOutStayUnset) {
  const Job job = load(job_text(load(clean + "[rdma]\ncards = 'a:1'\ntraffic_class = 0", {"rdma.all_cards=false"})));
  const RdmaSettings rdma = train::options_of(job).rdma;
  EXPECT_EQ(rdma.cards, "a:1");
  EXPECT_EQ(rdma.traffic_class, 0);
  EXPECT_EQ(rdma.all_cards, false);
  EXPECT_EQ(rdma.service_level, std::nullopt);
  EXPECT_THAT(error_in(clean, {"rdma.service_level=16"}), HasSubstr("must be a whole number from 0 to 15"));
}

TEST(JobFile, EverySettingIsInTheManualAndEveryShippedFileLoads) {
  const auto manual = read_file(in_source("docs/reference/job-file.md"));
  Job job;
  for (const auto& setting : train::settings_of(job)) {
    EXPECT_NE(manual.find(fmt::format("| `{}` |", setting.key)), std::string::npos) << setting.key;
  }
  std::size_t rows = 0;
  for (auto at = manual.find("## Settings"); at < manual.find("## Models"); at = manual.find("\n| `", at + 1)) ++rows;
  EXPECT_EQ(rows - 1, train::settings_of(job).size()) << "the manual has a key that the code lacks";
  for (const auto& entry : std::filesystem::directory_iterator(in_source("conf"))) {
    if (entry.path().extension() != ".toml") continue;
    EXPECT_EQ(error_of([&] { return train::load_job(entry.path()); }), "(no error)");
  }
}

}  // namespace
}  // namespace paceline::test

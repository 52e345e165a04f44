#pragma once

#include <paceline/blocking.hpp>
#include <paceline/checkpoint.hpp>
#include <paceline/error.hpp>
#include <paceline/policy.hpp>
#include <paceline/run_on.hpp>
#include <paceline/servers.hpp>
#include <paceline/subscriber.hpp>
#include <paceline/worker.hpp>

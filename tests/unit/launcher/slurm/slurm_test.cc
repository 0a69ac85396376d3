#include <gmock/gmock.h>

#include "base/text.h"
#include "launcher/slurm/node_list.h"
#include "launcher/slurm/step.h"

namespace rankrun {
namespace {

std::string Expanded(std::string_view list) {
  return Join(ExpandNodeList(list).value_or({"refused"}), " ");
}

TEST(Slurm, EveryFormOfNodeListExpandsInItsOrder) {
  EXPECT_EQ(Expanded("login"), "login");
  EXPECT_EQ(Expanded("node[3,1]"), "node3 node1");
  EXPECT_EQ(Expanded("n[1-2,05-06]"), "n1 n2 n05 n06");
  EXPECT_EQ(Expanded("gpu[08-10,12],login"), "gpu08 gpu09 gpu10 gpu12 login");
  EXPECT_EQ(Expanded("n[098-101]"), "n098 n099 n100 n101");
  EXPECT_EQ(Expanded("r[1-2]n[1-2]"), "r1n1 r1n2 r2n1 r2n2");
  EXPECT_EQ(Expanded("a[9-10]-ib.lab"), "a9-ib.lab a10-ib.lab");
  for (const char* bad : {"", "a,", "a[", "a]", "a[]", "a[2-1]", "a[1-x]",
                          "a[0-18446744073709551615]", "a[1-999][1-999]"}) {
    EXPECT_EQ(Expanded(bad), "refused") << bad;
  }
}

TEST(Slurm, CountsRepeat) {
  EXPECT_THAT(*ExpandCounts("5,1(x2)"), testing::ElementsAre(5, 1, 1));
  EXPECT_FALSE(ExpandCounts("1(x99999999999)"));
}

TEST(Slurm, OnlyARealStepCounts) {
  Environment job = {{"SLURM_JOB_ID", "7"}, {"SLURM_PROCID", "0"}, {"SLURM_STEP_NODELIST", "a"}};
  EXPECT_FALSE(*ReadSlurmStep(job));
  job["SLURM_STEP_ID"] = "4294967290";
  EXPECT_FALSE(*ReadSlurmStep(job));
  job["SLURM_STEP_ID"] = "1";
  job["SLURM_STEP_RESV_PORTS"] = "23501-23502";
  EXPECT_EQ((*ReadSlurmStep(job))->port, 23501);
}

}  // namespace
}  // namespace rankrun

# The base of CRWKV's ablation tables in docs/studies.md: about half a minute a run on one CPU core.
name: crwkv_short
model_type: RestorationModel
scale: 1
num_gpu: auto
manual_seed: 0

datasets:
  train:
    name: photos
    type: RestorationDataset
    dataroot_gt: datasets/train
    degradation: &noise {type: camera, sigma: [10, 30], clean: 0, white: 0, processed: 0.2} # all spatially correlated
    gt_size: 48
    use_hflip: true
    use_rot: true
    batch_size_per_gpu: 4
    num_worker_per_gpu: 0
  val:
    name: held_out
    type: RestorationDataset
    dataroot_gt: datasets/val
    degradation: *noise

network_g:
  type: CRWKV
  dim: 16
  num_blocks: [1, 1, 1, 1]
  num_refinement_blocks: 0
  hidden_ratio: 2
  residual_scale: 0.1
  head_scale: 0.3

path:
  pretrain_network_g: ~

train:
  total_iter: 200
  warmup_iter: 30
  optim_g: {type: Muon, lr: 8.0e-3, momentum: 0.9}
  scheduler: {type: HoldDecayLR, hold: 0.3, eta_min: 1.0e-5, shape: linear}
  pixel_opt: {type: L1Loss}
  amp: auto # bfloat16 on a GPU; ~ for float32
  cuda_graph: true # on GPUs, replays each step's kernels

val:
  val_freq: 10000
  save_img: false
  save_best: false
  metrics:
    psnr: {type: calculate_psnr, crop_border: 0}

logger:
  print_freq: 100
  save_checkpoint_freq: 10000
  use_tb_logger: false

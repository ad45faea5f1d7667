# PolyU's 12 real pairs from the Sony camera, in RGB. The bundled `denoise` was trained on the other cameras' photos,
# so only these are unseen, and the score compares with no published one. For all 100 pairs, with other weights:
#   crwkv-sr test -opt polyu -m FILE --force_yml datasets:test:name=PolyU \
#     datasets:test:dataroot_gt=datasets/PolyU/gt datasets:test:dataroot_lq=datasets/PolyU/noisy
name: polyu
model_type: RestorationModel
scale: 1
num_gpu: auto

datasets:
  test:
    name: PolyU_Sony
    type: RestorationDataset
    dataroot_gt: datasets/PolyU_Sony/gt
    dataroot_lq: datasets/PolyU_Sony/noisy

path:
  pretrain_network_g: denoise

val:
  baseline: true
  round: true # CRWKV's authors score the output unrounded
  save_img: false
  metrics:
    psnr: {type: calculate_psnr, crop_border: 0}
    ssim: {type: calculate_ssim, crop_border: 0} # the 2-D window, on each channel
    ssim_3d: {type: calculate_ssim_3d, crop_border: 0} # as in CRWKV's paper
    psnr_y: {type: calculate_psnr, crop_border: 0, test_y_channel: true}
    ssim_y: {type: calculate_ssim, crop_border: 0, test_y_channel: true}
